"""The stage that takes one part of a composition, for --part."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from streamvit.dialects.read import unwrap
from streamvit.dialects.table import Rule, Table
from streamvit.errors import UsageError
from streamvit.ledger import Ledger
from streamvit.models.family import PARTS
from streamvit.tensor import Tensor

_TOWER = re.compile(r"vis(ion|ual)")


def telling(tensors: Sequence[Tensor], part: str) -> list[str]:
    """List the names to recognise the model by. A tower without rules may outnumber the rest."""
    names = [tensor.name for tensor in tensors]
    others = [name for name in names if not _TOWER.search(name)]
    return others if part == "language" and others else names


def take_part(
    tensors: Sequence[Tensor], table: Table, prefix: str, part: str, ledger: Ledger
) -> Iterator[Tensor]:
    """Yield the part's tensors. One without a rule stays if it lies among them."""
    family = table.family
    # A tower with no rules leaves a source that looks like a lone language model.
    scope = "" if family.kind == part else f"{part}."
    if scope and scope not in family.parts:
        own = [name for name in PARTS if f"{name}." in family.parts]
        raise UsageError(
            f"The source is a {family}, which has no {part} part. "
            + (f"Choose {' or '.join(own)} with --part." if own else "Leave --part out.")
        )
    found = {each.name: table.by_name.find(unwrap(each.name, prefix)) for each in tensors}
    is_in = {name: each[0].scope.startswith(scope) for name, each in found.items() if each}
    # A language model's head lies outside the module that holds the rest.
    root = _module_of(
        name
        for name, each in found.items()
        if each and is_in[name] and isinstance(each[0], Rule) and not each[0].slots[0].tied_to
    )
    others = tuple({_child(root, name) for name, inside in is_in.items() if not inside})
    for tensor in tensors:
        is_among = tensor.name.startswith(root) and _child(root, tensor.name) not in others
        if is_in.get(tensor.name, is_among):
            yield tensor
        else:
            ledger.drop(tensor, f"--part takes the {part} part alone")


def _module_of(names: Iterable[str]) -> str:
    levels = map(set, zip(*(name.split(".")[:-1] for name in names), strict=False))
    return "".join(f"{level.pop()}." for level in takewhile(lambda each: len(each) == 1, levels))


def _child(root: str, name: str) -> str:
    return name.removeprefix(root).partition(".")[0] if name.startswith(root) else ""

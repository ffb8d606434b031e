"""The stage from a dialect's tensors to canonical ones."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from streamvit.dialects.layout import strip
from streamvit.dialects.table import Aside, Constant, Found, Rule, Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models.model import Facts, Model, within
from streamvit.tensor import Tensor, stages

# torch.compile, FSDP and activation checkpointing put these at any level of a name.
WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|(fsdp|checkpoint)_wrapped_module|fpw_module)\.")
_MOST_STACKED_BLOCKS = 4096


@dataclass(frozen=True)
class Tie:
    """A name that the source leaves out, because it shares another's values."""

    name: str
    twin: str
    reason: str


@dataclass(frozen=True)
class Detected:
    """The model that a source holds, and how its names are read."""

    table: Table
    prefix: str  # That DataParallel or a training harness put before the names.
    model: Model
    ties: Sequence[Tie]
    unmapped: Sequence[Tensor]
    unknown: Sequence[str]  # What its config has that streamvit cannot interpret.
    doubts: Sequence[str]  # Warnings, on what had to be assumed.

    def find(self, name: str) -> Found:
        return self.table.by_name.find(unwrap(name, self.prefix))


def read(
    tensors: Iterable[Tensor], source: Detected, aside: list[Tensor], ledger: Ledger
) -> Iterator[Tensor]:
    """Those that have a canonical form, in it, with the copies of tied ones last.

    The others are set `aside`, unless a rule drops them.
    """
    shared, twins = {tie.twin for tie in source.ties}, {}
    for tensor in tensors:
        match source.find(tensor.name):
            case (Rule() as rule, index):
                for block, number in blocks_of(tensor, rule, index):
                    for part in to_canonical(block, rule, number, source.model.facts):
                        if part.name in shared:
                            twins[part.name] = part
                        yield part
            case (Constant(), _):
                ledger.drop(tensor, "a constant that is made for each target")
            case (Aside(action="drop", reason=reason), _):
                ledger.drop(tensor, reason)
            case _:
                aside.append(tensor)
    for tie in source.ties:
        yield replace(twins[tie.twin], name=tie.name, generated=tie.reason)


def unwrap(name: str, prefix: str) -> str:
    """The name as the dialect has it, or nothing for one outside the prefix."""
    name = WRAPPERS.sub("", name)
    return name.removeprefix(prefix) if name.startswith(prefix) else ""


def blocks_of(tensor: Tensor, rule: Rule, index: int | None) -> Sequence[tuple[Tensor, int | None]]:
    if not rule.is_stacked:
        return [(tensor, index)]
    if not (tensor.shape and 0 < tensor.shape[0] <= _MOST_STACKED_BLOCKS):
        raise Error(
            f"{tensor.name!r} has the shape {list(tensor.shape)}, where a stack of up to "
            f"{_MOST_STACKED_BLOCKS} blocks is expected. Check that it belongs to this model."
        )
    return [(tensor[number], number) for number in range(tensor.shape[0])]


def to_canonical(
    tensor: Tensor, rule: Rule, index: int | None, facts: Facts, *, keep_padding: bool = False
) -> Iterator[Tensor]:
    """One tensor for each of the rule's slots."""
    if rule.layout:
        sizes = sizes_for(rule, facts) if rule.layout.keeps_shape else {}
        tensor = rule.layout.reverse().apply(tensor, sizes)
    if rule.padding and not keep_padding:
        stated = facts.get(rule.slots[0].sizes[rule.padding.axis])
        least = max(stated, 1) if type(stated) is int else 1
        tensor = strip(tensor, rule.padding.axis, rule.padding.sizes, least)
    return stages.split(tensor, rule.canonical_names(index))


def sizes_for(rule: Rule, facts: Facts) -> dict[str, int]:
    return {name: each for name, each in within(rule.scope, facts).items() if type(each) is int}

"""The stage from a dialect's tensors to canonical ones."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from streamvit.dialects.layout import strip
from streamvit.dialects.table import Aside, Constant, Found, Rule, Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models.model import Model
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
    kept: Sequence[Tensor]  # A rule has them written under their own names.
    unmapped: Sequence[Tensor]

    def find(self, name: str) -> Found:
        return self.table.by_name.find(unwrap(name, self.prefix))


def read(tensors: Iterable[Tensor], source: Detected, ledger: Ledger) -> Iterator[Tensor]:
    """Those that have a canonical form, in it. The copies of tied ones come last."""
    shared, twins = {tie.twin for tie in source.ties}, {}
    for tensor in tensors:
        match source.find(tensor.name):
            case (Rule() as rule, index):
                for block, number in blocks_of(tensor, rule, index):
                    for part in to_canonical(block, rule, number):
                        if part.name in shared:
                            twins[part.name] = part
                        yield part
            case (Constant(), _):
                ledger.drop(tensor, "a constant that is made for each target")
            case (Aside(action="drop", reason=reason), _):
                ledger.drop(tensor, reason)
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
    tensor: Tensor, rule: Rule, index: int | None, *, keep_padding: bool = False
) -> Iterator[Tensor]:
    """One tensor for each of the rule's slots."""
    if rule.layout:
        tensor = rule.layout.reverse().apply(tensor, {})
    if rule.padding and not keep_padding:
        tensor = strip(tensor, rule.padding.axis, rule.padding.sizes)
    return stages.split(tensor, rule.canonical_names(index))

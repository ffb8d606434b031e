"""The stage from a dialect's tensors to canonical ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from streamvit.dialects.configs import Documents
from streamvit.dialects.layout import strip
from streamvit.dialects.table import Aside, Constant, Found, Rule, Table
from streamvit.ledger import Ledger
from streamvit.models import rope
from streamvit.models.model import Facts, Model, within
from streamvit.models.patterns import Numbers
from streamvit.tensor import Tensor, stages
from streamvit.tensor.wrappers import WRAPPERS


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
    documents: Documents  # That it was read with.
    unknown: Sequence[str]  # What its config has that streamvit cannot interpret.
    remarks: Ledger  # On what had to be assumed.

    def find(self, name: str) -> Found:
        return self.table.by_name.find(unwrap(name, self.prefix))


def read(
    tensors: Iterable[Tensor], source: Detected, aside: list[Tensor], ledger: Ledger
) -> Iterator[Tensor]:
    """Those that have a canonical form, in it, with the copies of tied ones last.

    The others are set `aside`, unless a rule drops them.
    """
    shared, twins = {tie.twin for tie in source.ties}, {}
    is_interleaved = any(fact.endswith(rope.INTERLEAVED) for fact in source.model.facts)
    for tensor in tensors:
        match source.find(tensor.name):
            case (Rule() as rule, _) if is_void(tensor, rule):
                ledger.drop(tensor, "it is empty")
            case (Rule() as rule, numbers):
                for layer, place in layers_of(tensor, rule, numbers):
                    for part in to_canonical(layer, rule, place, source.model.facts):
                        if part.name in shared:
                            twins[part.name] = part
                        yield rope.deinterleaved(part, source.model) if is_interleaved else part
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
    if "_module." in name or "_mod." in name:  # The search takes twenty times as long.
        name = WRAPPERS.sub("", name)
    return name.removeprefix(prefix) if name.startswith(prefix) else ""


def is_void(tensor: Tensor, rule: Rule) -> bool:
    """It stands where a model has no such tensor, and is made again for a target that needs it."""
    return rule.default is not None and 0 in tensor.shape


def layers_of(tensor: Tensor, rule: Rule, numbers: Numbers) -> list[tuple[Tensor, Numbers]]:
    if not rule.stack:
        return [(tensor, numbers)]
    layers = enumerate(stages.unstack(tensor))
    return [(layer, {**numbers, rule.stack: number}) for number, layer in layers]


def to_canonical(
    tensor: Tensor, rule: Rule, numbers: Numbers, facts: Facts, *, keep_padding: bool = False
) -> Iterator[Tensor]:
    """One tensor for each of the rule's slots."""
    tensor = stages.add(tensor, -rule.addend)
    if rule.layout:
        tensor = rule.layout.reverse().apply(tensor, sizes_for(rule, facts))
    if rule.padding and not keep_padding:
        stated = facts.get(rule.slots[0].sizes[rule.padding.axis])
        least = max(stated, 1) if type(stated) is int else 1
        tensor = strip(tensor, rule.padding.axis, rule.padding.sizes, least)
    return stages.split(tensor, rule.canonical_names(numbers), _shares(tensor, rule, facts))


def _shares(tensor: Tensor, rule: Rule, facts: Facts) -> list[int]:
    """The rows of each unequal part. Those of one size may be unknown, and take what is left."""
    if not (rule.is_unequal and tensor.shape):
        return []
    sizes = [slot.sizes[0] for slot in rule.slots]
    known = {size: facts[size] for size in sizes if type(facts.get(size)) is int}
    unknown = [size for size in sizes if size not in known]
    if len(set(unknown)) > 1:
        return []
    left = (tensor.shape[0] - sum(known.get(size, 0) for size in sizes)) // max(len(unknown), 1)
    return [known.get(size, max(left, 1)) for size in sizes]


def sizes_for(rule: Rule, facts: Facts) -> dict[str, int]:
    """Those that a layout may name."""
    sizes = {name: each for name, each in within(rule.scope, facts).items() if type(each) is int}
    if side := sizes.get("patch_size"):
        sizes = {"patch_height": side, "patch_width": side} | sizes
    return sizes

"""The stage from a dialect's tensors to canonical ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from streamvit.dialects import apply
from streamvit.dialects.configs import Documents
from streamvit.dialects.table import Aside, Constant, Found, Rule, Table
from streamvit.ledger import Ledger
from streamvit.models import rope
from streamvit.models.model import Facts, Model, within
from streamvit.models.patterns import Numbers
from streamvit.tensor import Tensor
from streamvit.tensor.wrappers import WRAPPERS


@dataclass(frozen=True)
class Tie:
    """A name that the source leaves out, because it is tied to another."""

    name: str
    twin: str
    reason: str


@dataclass(frozen=True)
class Recognised:
    """What names tell of their model, before any shape is looked at."""

    names: Sequence[str]
    is_edited: bool
    closest: Sequence[Table]  # Those that know the most names, and of these miss the fewest.
    prefix: str  # What comes before the tables' names.
    names_known: int
    is_known: bool  # They are close enough.

    @property
    def table(self) -> Table | None:
        return self.closest[0] if self.is_known else None


@dataclass(frozen=True)
class Detected:
    """The model that a source holds, and how its names are read."""

    recognised: Recognised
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
    """Yield the source's tensors in canonical form, with the copies of tied ones last.

    Those that have no such form are set `aside`, unless a rule drops them.
    """
    tied_to, twins = {tie.twin for tie in source.ties}, {}
    is_interleaved = any(fact.endswith(rope.INTERLEAVED) for fact in source.model.facts)
    for tensor in tensors:
        match source.find(tensor.name):
            case (Rule() as rule, _) if is_void(tensor, rule):
                ledger.drop(tensor, "it is empty")
            case (Rule() as rule, numbers):
                for layer, place in apply.layers_of(tensor, rule, numbers):
                    for each in to_canonical(layer, rule, place, source.model.facts):
                        if each.name in tied_to:
                            twins[each.name] = each
                        yield rope.deinterleaved(each, source.model) if is_interleaved else each
            case (Constant(), _):
                ledger.drop(tensor, "a constant that is made for each target")
            case (Aside(action="drop", reason=reason), _):
                ledger.drop(tensor, reason)
            case _:
                aside.append(tensor)
    for tie in source.ties:
        yield replace(twins[tie.twin], name=tie.name, generated=tie.reason)


def unwrap(name: str, prefix: str) -> str:
    """Take the wrappers and the prefix off a name. One outside the prefix becomes empty."""
    if "_module." in name or "_mod." in name:  # The search takes twenty times as long.
        name = WRAPPERS.sub("", name)
    return name.removeprefix(prefix) if name.startswith(prefix) else ""


def is_void(tensor: Tensor, rule: Rule) -> bool:
    """Is it an empty stand-in for an absent tensor? A target that needs one makes it again."""
    return rule.default is not None and 0 in tensor.shape


def to_canonical(
    layer: Tensor, rule: Rule, numbers: Numbers, facts: Facts, *, keep_padding: bool = False
) -> Iterator[Tensor]:
    """Apply a rule backwards, with the sizes that the facts give, for one tensor in each slot."""
    if rule.padding and keep_padding:
        rule = replace(rule, padding=None)
    least = _size(facts, rule.slots[0].sizes[rule.padding.axis]) if rule.padding else 0
    rows = [slot.sizes[0] for slot in rule.slots] if rule.is_unequal else []
    unknown = {each for each in rows if not _size(facts, each)}
    shares = [_size(facts, each) for each in rows] if len(unknown) < 2 else []
    names, sizes = rule.canonical_names(numbers), sizes_for(rule, facts) if rule.layout else {}
    return apply.backwards(rule, layer, names, shares, sizes, least=max(least, 1))


def _size(facts: Facts, name: str) -> int:
    """Get a size, or 0 if it is not known."""
    return size if type(size := facts.get(name)) is int else 0


def sizes_for(rule: Rule, facts: Facts) -> dict[str, int]:
    """Collect the sizes that a layout may name, from the facts of the rule's part."""
    sizes = {name: each for name, each in within(rule.scope, facts).items() if type(each) is int}
    if side := sizes.get("patch_size"):
        sizes = {"patch_height": side, "patch_width": side} | sizes
    return sizes

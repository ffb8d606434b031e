"""A table: the rules of one dialect for one model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from streamvit.dialects.layout import Layout
from streamvit.models import patterns
from streamvit.models.family import Family, Slot
from streamvit.models.model import Facts, Model, split_fact
from streamvit.models.patterns import Matcher
from streamvit.models.positions import Positions


@dataclass(frozen=True, slots=True)
class Condition:
    """Each term is a canonical tensor's name, a fact's, or "fact=value"."""

    when: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()

    def holds(self, model: Model) -> bool:
        return model.truths.issuperset(self.when) and model.truths.isdisjoint(self.unless)


@dataclass(frozen=True, slots=True)
class Default:
    """The value of a tensor that the source lacks."""

    value: float
    condition: Condition


@dataclass(frozen=True, slots=True)
class Padding:
    """Zeros along a canonical axis, up to the next of these sizes."""

    axis: int
    sizes: tuple[int, ...]
    condition: Condition


@dataclass(frozen=True, slots=True)
class Rule:
    """A dialect's tensor: its slots joined along the first axis, padded, then rearranged."""

    pattern: str
    slots: tuple[Slot, ...]
    layout: Layout | None
    condition: Condition  # For it to be needed and written. It is always read.
    group: str | None  # Of optional rules, which are all present or all absent.
    default: Default | None
    padding: Padding | None

    @property
    def scope(self) -> str:
        return self.slots[0].scope

    @property
    def is_stacked(self) -> bool:
        """One tensor holds all blocks, along a first axis."""
        return patterns.INDEX in self.slots[0].name and patterns.INDEX not in self.pattern

    def canonical_names(self, index: int | None) -> list[str]:
        return [slot.name.replace(patterns.INDEX, str(index)) for slot in self.slots]

    def indices(self, model: Model) -> range:
        return range(model.depth(self.scope) if patterns.INDEX in self.slots[0].name else 1)


@dataclass(frozen=True, slots=True)
class Constant:
    """A tensor that is made for the target, and has no canonical form."""

    pattern: str
    operation: str
    scope: str
    condition: Condition


@dataclass(frozen=True, slots=True)
class Aside:
    """A name that is known, and has no canonical form."""

    pattern: str
    action: str  # "drop", "keep", "unmapped" or "refuse".
    reason: str
    scope: str


@dataclass(frozen=True, slots=True)
class Note:
    """Advice for the consumer, a warning, or the reason that it cannot take the model."""

    text: str
    scope: str
    condition: Condition
    kind: str  # "advice", "warn" or "refuse".


# What a table has for a name, with the block number in that name.
Found = tuple[Rule | Constant | Aside, int | None] | None


@dataclass(frozen=True, eq=False)
class Table:
    dialect: str
    family: Family
    is_target: bool
    borrows: bool  # It takes names from another dialect, which has the first claim to them.
    rules: Sequence[Rule]
    constants: Sequence[Constant]
    asides: Sequence[Aside]
    notes: Sequence[Note]
    positions: Positions
    facts: Facts  # What holds unless the tensors, a config or the user say otherwise.
    remedies: Mapping[str, str]  # What to set where a fact is another.
    fixed: Collection[str]  # The facts that its library has no setting for.
    holds: Collection[str]  # The unusual settings that it has a place for, as a condition's terms.
    config: Mapping[tuple[str, ...], Any]  # config.json's template, by path.
    spellings: Mapping[str, Mapping[str, Sequence[str]]]  # Of each fact's values.
    fallbacks: Sequence[Rule] = ()  # A recipe's, which only read.

    def __str__(self) -> str:
        return f"{self.family} in the {self.dialect} dialect"

    @cached_property
    def by_name(self) -> Matcher[Rule | Constant | Aside]:
        entries: list[Rule | Constant | Aside] = [*self.rules, *self.fallbacks]
        entries += [*self.constants, *self.asides]
        return Matcher((entry.pattern, entry) for entry in entries)

    def writers(self, model: Model) -> dict[str, Rule]:
        """The rule that writes each slot of this model: the first whose condition holds."""
        return {
            slot.name: rule
            for rule in reversed(self.rules)
            if rule.condition.holds(model)
            for slot in rule.slots
        }

    def missing(self, model: Model) -> Iterator[str]:
        """This dialect's names for the tensors that it needs and the model lacks."""
        held = {header.slot.name for header in model.headers.values()}
        rules = [rule for rule in self.rules if rule.condition.holds(model)]
        groups = {rule.group for rule in rules if any(slot.name in held for slot in rule.slots)}
        for rule in rules:
            # What only joins the parts, as CLIP's logit_scale, goes with any one of them.
            is_gone = rule.scope.startswith(model.absent) or (model.absent and not rule.scope)
            if rule.group in (None, *groups) and not is_gone:
                for index in rule.indices(model):
                    if not all(name in model.headers for name in rule.canonical_names(index)):
                        yield patterns.spell(rule.pattern, index)

    def spelled(self, fact: str, value: Any) -> Any:
        """A fact's value in this dialect's words."""
        return self._spellings_of(fact).get(str(value), [value])[0]

    def meant(self, fact: str, word: Any) -> Any:
        meanings = self._spellings_of(fact).items()
        return next((value for value, words in meanings if word in words), word)

    def _spellings_of(self, fact: str) -> Mapping[str, Sequence[str]]:
        return self.spellings.get(split_fact(fact)[1], {})

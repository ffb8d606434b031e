"""A table: the rules of one dialect for one model, and what it has to say of a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from streamvit.dialects.layout import Layout
from streamvit.models import patterns
from streamvit.models.family import Family, Slot
from streamvit.models.model import QUOTED_FACT, Facts, Model, within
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


@dataclass(frozen=True, slots=True)
class Note:
    """Advice for the consumer, or the reason that it cannot take the model."""

    text: str
    scope: str
    condition: Condition
    refuses: bool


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
            if rule.group in (None, *groups) and not rule.scope.startswith(model.absent):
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
        return self.spellings.get(fact.rpartition(".")[2], {})


def refusals(model: Model, table: Table) -> Iterator[str]:
    return _notes(model, table, refuses=True)


def advice(model: Model, table: Table) -> Iterator[str]:
    return _notes(model, table, refuses=False)


def differences(model: Model, table: Table, *, configured: bool) -> Iterator[str]:
    """What the weights do not say. `configured` is for an output whose config.json says it."""
    for fact, remedy in table.remedies.items():
        name = fact.rpartition(".")[2]
        scope, words = fact.removesuffix(name), name.replace("_", " ")
        if not any(each.startswith(scope) for each in model.headers):
            continue
        value, usual = model.facts.get(fact), table.facts.get(fact)
        if value is None and usual is not None:
            how = f"Give another with --set {name}=..." if configured else "Check that it is right."
            yield f"The source does not state its {words}, and {table.dialect} takes {usual}. {how}"
        elif value != usual and not configured:
            contrast = f", and the default in {table.dialect} is {usual}" if usual else ""
            if filled := _fill(remedy, scope, model, table):
                yield f"The source's {words} is {value}{contrast}. {filled}"


def _notes(model: Model, table: Table, *, refuses: bool) -> Iterator[str]:
    for note in table.notes:
        is_absent = note.scope.startswith(model.absent)
        if note.refuses == refuses and not is_absent and note.condition.holds(model):
            yield from filter(None, [_fill(note.text, note.scope, model, table)])


def _fill(text: str, scope: str, model: Model, table: Table) -> str | None:
    """None unless every fact that the text quotes is known."""
    facts = within(scope, model.facts)
    if not all(fact in facts for fact in QUOTED_FACT.findall(text)):
        return None
    return QUOTED_FACT.sub(lambda fact: str(table.spelled(fact[1], facts[fact[1]])), text)

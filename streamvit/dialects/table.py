"""A table: the rules of one dialect for one model."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from streamvit.dialects.apply import Arrangement
from streamvit.models import patterns
from streamvit.models.family import Family, Slot
from streamvit.models.model import Facts, Model, split_fact
from streamvit.models.patterns import Matcher, Numbers
from streamvit.models.positions import Positions


@dataclass(frozen=True, slots=True)
class Condition:
    """When a rule or a note applies. A term is a canonical tensor, a fact, or "fact=value".

    A term with a number, as "block.{i}.router", says in which blocks a tensor is needed.
    """

    when: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()

    def holds(self, model: Model) -> bool:
        is_met = all(term in model.truths or "{" in term for term in self.when)
        return is_met and model.truths.isdisjoint(self.unless)

    def holds_at(self, model: Model, numbers: Numbers) -> bool:
        when, unless = (
            [patterns.spell(term, numbers) for term in terms if "{" in term]
            for terms in (self.when, self.unless)
        )
        return model.truths.issuperset(when) and model.truths.isdisjoint(unless)


@dataclass(frozen=True, slots=True)
class Rule(Arrangement):
    """How one tensor of a dialect is made of canonical ones, which are its members."""

    pattern: str
    slots: tuple[Slot, ...]
    condition: Condition  # For it to be needed and written. It is always read.
    group: str | None  # Of optional rules, which are all present or all absent.
    default: float | None  # The value of a tensor that the source lacks.
    defaults_when: Condition
    pads_when: Condition  # Padding is always stripped.

    @property
    def scope(self) -> str:
        return self.slots[0].scope

    @property
    def is_unequal(self) -> bool:
        """May its members have different numbers of rows?"""
        return len({slot.sizes[:1] for slot in self.slots}) > 1

    def canonical_names(self, numbers: Numbers) -> list[str]:
        return [patterns.spell(slot.name, numbers) for slot in self.slots]

    def places(self, model: Model) -> Iterator[Numbers]:
        """Yield the numbers of each tensor that the model needs by this rule."""
        # A model lacks tensors long before a number reaches the count of all that it has.
        most, counts = len(model.headers) + 100, dict(self.slots[0].counts)
        for values in product(*(range(min(model.count(each), most)) for each in counts.values())):
            numbers = dict(zip(counts, values, strict=True))
            if self.condition.holds_at(model, numbers):
                yield numbers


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
    """Advice for the consumer, a warning, a doubt, or the reason that it cannot take the model."""

    text: str
    scope: str
    condition: Condition
    kind: str  # "advice", "warn", "doubt" or "refuse".
    name: str  # Of a doubt, for --accept.


Entry = Rule | Constant | Aside
# What a table has for a name, with the numbers in that name.
Found = tuple[Entry, Numbers] | None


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
    types: Mapping[str, Sequence[str]]  # The `model_type`s that each scope is for. "*" is any.
    choices: Mapping[str, Sequence[str]]  # The parts that may stand in each open scope.
    chosen: Mapping[str, str]  # Those that do.
    vary: Callable[[Mapping[str, str]], "Table"]  # The same table, with these chosen.
    fallbacks: Sequence[Rule] = ()  # A recipe's, which only read.

    def __str__(self) -> str:
        return f"{self.family} in the {self.dialect} dialect"

    @cached_property
    def by_name(self) -> Matcher[Entry]:
        entries: list[Entry] = [*self.rules, *self.fallbacks, *self.constants, *self.asides]
        return Matcher((entry.pattern, entry) for entry in entries)

    def best_variant(self, merit: Callable[["Table"], tuple[float, ...]]) -> "Table":
        """Choose the parts with the most merit, one by one, as none bears on another."""
        best = self
        for scope, parts in self.choices.items():
            others = (self.vary({**best.chosen, scope: part}) for part in parts)
            best = max([best, *others], key=merit)
        return best

    def edited(self, edit: Callable[["Table"], "Table"]) -> "Table":
        """Apply an edit to the table, and to each of its variants."""
        return replace(edit(self), vary=lambda chosen: self.vary(chosen).edited(edit))

    def writers(self, model: Model) -> dict[str, Rule]:
        """Find the rule that writes each slot of this model: the first whose condition holds."""
        return {
            slot.name: rule
            for rule in reversed(self.rules)
            if rule.condition.holds(model)
            for slot in rule.slots
        }

    def missing(self, model: Model) -> Iterator[str]:
        """Yield this dialect's names for the tensors that it needs and the model lacks."""
        held = {header.slot.name for header in model.headers.values()}
        rules = [rule for rule in self.rules if rule.condition.holds(model)]
        groups = {rule.group for rule in rules if any(slot.name in held for slot in rule.slots)}
        reported = set[str]()  # A later rule for the same tensors is only another spelling.
        for rule in rules:
            # What only joins the parts, as CLIP's logit_scale, goes with any one of them.
            is_gone = rule.scope.startswith(model.absent) or (model.absent and not rule.scope)
            if rule.group in (None, *groups) and not is_gone:
                for numbers in rule.places(model):
                    lacking = {n for n in rule.canonical_names(numbers) if n not in model.headers}
                    if lacking - reported:
                        reported |= lacking
                        yield patterns.spell(rule.pattern, numbers)

    def spelled(self, fact: str, value: Any) -> Any:
        """Put a fact's value into this dialect's words."""
        return self._spellings_of(fact).get(str(value), [value])[0]

    def meant(self, fact: str, word: Any) -> Any:
        """Find the value of a fact that this dialect's word stands for."""
        meanings = self._spellings_of(fact).items()
        return next((value for value, words in meanings if word in words), word)

    def _spellings_of(self, fact: str) -> Mapping[str, Sequence[str]]:
        return self.spellings.get(split_fact(fact)[1], {})

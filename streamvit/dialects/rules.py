"""A table: the rules of one dialect for one model, and the look-ups that run it both ways."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal, TypeVar

from streamvit.dialects import patterns
from streamvit.dialects.canonical import Facts, Slot
from streamvit.dialects.layout import Layout

T = TypeVar("T")


@dataclass(frozen=True)
class Rule:
    """A dialect's tensor: its slots joined along the first axis, then rearranged."""

    pattern: str
    slots: tuple[Slot, ...]
    layout: Layout | None
    optional: bool

    @property
    def scope(self) -> str:
        return self.slots[0].scope

    def canonical_names(self, index: int | None) -> list[str]:
        return [patterns.spell(slot.name, index) for slot in self.slots]


@dataclass(frozen=True)
class Aside:
    """A name that is known, and has no canonical form."""

    pattern: str
    action: Literal["drop", "unmapped", "refuse"]
    reason: str


@dataclass(frozen=True)
class Note:
    """Advice for the consumer. A condition is a canonical tensor's name, or "fact=value"."""

    text: str
    when: str | None = None
    unless: str | None = None


class Matcher(Generic[T]):
    """Finds the first of many patterns that a name fits, in one pass."""

    def __init__(self, entries: Sequence[tuple[str, T]]) -> None:
        self._entries = entries
        self._regex = re.compile(
            "|".join(
                f"(?P<_{number}>{patterns.to_regex(pattern)})"
                for number, (pattern, _) in enumerate(entries)
            ),
            re.DOTALL,
        )

    def find(self, name: str) -> tuple[T, int | None] | None:
        """The pattern's entry, and the block number in the name."""
        match = self._regex.fullmatch(name)
        if not (match and match.lastgroup and match.lastindex):
            return None
        pattern, entry = self._entries[int(match.lastgroup.removeprefix("_"))]
        return entry, int(match[match.lastindex + 1]) if patterns.INDEX in pattern else None


@dataclass(frozen=True)
class Table:
    dialect: str
    model: str
    rules: Sequence[Rule]
    asides: Sequence[Aside]
    facts: Facts  # What holds for every model of this dialect.
    config: Mapping[str, Sequence[str]]  # Where config.json may state each fact.
    notes: Sequence[Note]

    def __str__(self) -> str:
        return f"{self.model} in the {self.dialect} dialect"

    @cached_property
    def by_name(self) -> Matcher[Rule | Aside]:
        entries: list[Rule | Aside] = [*self.rules, *self.asides]
        return Matcher([(entry.pattern, entry) for entry in entries])

    @cached_property
    def by_canonical_name(self) -> Matcher[tuple[Rule, Slot]]:
        return Matcher([(slot.name, (rule, slot)) for rule in self.rules for slot in rule.slots])

    def missing(self, canonical_names: Collection[str], facts: Facts) -> Iterator[str]:
        """This dialect's names for the tensors that a model of this depth lacks.

        An optional rule asks for all or nothing: every block, and every member of a fused group.
        """
        found = filter(None, map(self.by_canonical_name.find, canonical_names))
        in_use = {rule.pattern for (rule, _), _ in found}
        for rule in self.rules:
            if rule.optional and rule.pattern not in in_use:
                continue
            repeats = facts.get(f"{rule.scope}depth", 1) if patterns.INDEX in rule.pattern else 1
            for index in range(int(repeats)):
                if not all(name in canonical_names for name in rule.canonical_names(index)):
                    yield patterns.spell(rule.pattern, index)

"""A family of models and its canonical tensors, from its file in `families/` or from a recipe.

docs/recipes.md explains the keys.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from streamvit.errors import Error
from streamvit.io.toml_documents import read_packaged, under
from streamvit.models import patterns

Definition = Mapping[str, Any]

# The kinds of family that --part can take out of a composition, where each has its kind's name.
PARTS = ("language", "vision", "text")

_MOST_NESTING = 8
_MOST_SLOTS = 10_000


@dataclass(frozen=True, slots=True)
class Slot:
    """A canonical tensor, or one for each value of the numbers in its name."""

    name: str
    sizes: tuple[str, ...]  # The facts that its shape states.
    counts: tuple[tuple[str, str], ...]  # The letter of each number, and the fact that counts it.
    tied_to: str | None  # The tensor that it may be tied to.
    scope: str = ""  # The prefix of its part, which its facts have too.
    spare: bool = False  # A target may have no place for it.
    early: bool = False  # Outside the blocks, it goes to a pipeline's first stage.
    follows: tuple[str, ...] = ()  # The tensors that it is left out with.


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    kind: str  # One of PARTS, or what sort of composition it is.
    slots: Mapping[str, Slot]
    parts: Mapping[str, "Family"]  # By prefix.
    stack: str  # The prefix of the blocks that --pipeline divides.

    def __str__(self) -> str:
        return self.name

    @cached_property
    def scopes(self) -> list[str]:
        return list(dict.fromkeys(["", *(slot.scope for slot in self.slots.values())]))

    @cached_property
    def members(self) -> dict[str, "Family"]:
        """The family itself, and its parts that are whole models, by prefix."""
        return {"": self} | {prefix: part for prefix, part in self.parts.items() if part.kind}

    @cached_property
    def tower(self) -> str | None:
        """The prefix of its vision tower, or None if it has none."""
        return next((at for at, each in self.members.items() if each.kind == "vision"), None)

    @cached_property
    def lineup(self) -> dict[str, tuple[str, frozenset[Slot]]]:
        """Each member's name and slots. A name alone could be a recipe's or a built-in one's."""
        members = self.members.items()
        return {prefix: (each.name, frozenset(each.slots.values())) for prefix, each in members}

    def has(self, kind: str) -> bool:
        return any(member.kind == kind for member in self.members.values())


@dataclass(frozen=True, eq=False)
class Families:
    definitions: Mapping[str, Definition]
    _built: dict[object, Family] = field(default_factory=dict)

    @property
    def whole(self) -> list[str]:
        """The names of the families that are whole models, and not only pieces of one."""
        return [name for name in self.definitions if self.get(name).kind]

    def get(self, name: str, parts: Mapping[str, str] = {}, nesting: int = 0) -> Family:
        """Build a family, once. `parts` names other families than its usual ones, by prefix."""
        if name not in self.definitions:
            raise Error(f"there is no family {name!r}")
        if nesting > _MOST_NESTING:
            raise Error(f"the family {name!r} is nested too deeply, or is a part of itself")
        if (key := (name, *sorted(parts.items()))) not in self._built:
            self._built[key] = self._build(name, parts, nesting + 1)
        return self._built[key]

    def _build(self, name: str, chosen: Mapping[str, str], nesting: int) -> Family:
        definition = self.definitions[name]
        with under("families", name, "extends"):
            bases = [self.get(base, chosen, nesting) for base in definition.get("extends", [])]
        with under("families", name, "parts"):
            parts = {
                f"{prefix}.": self.get(chosen.get(f"{prefix}.", part), {}, nesting)
                for prefix, part in definition.get("parts", {}).items()
            }
        same = definition.get("same", {})
        stack = f"{definition['stack']}." if "stack" in definition else ""
        slots = list(_own_slots(name, definition))
        slots += [slot for base in bases for slot in base.slots.values()]
        for prefix, part in parts.items():
            slots += [_under(prefix, slot, same, stack) for slot in part.slots.values()]
            if len(slots) > _MOST_SLOTS:
                raise Error(f"the family {name!r} has more than {_MOST_SLOTS:,} tensors")
        return Family(
            name,
            definition.get("kind") or next((base.kind for base in bases), ""),
            {slot.name: _marked(slot, definition) for slot in slots},
            {prefix: part for base in bases for prefix, part in base.parts.items()} | parts,
            stack or next((base.stack for base in bases), ""),
        )


@cache
def built_in_families() -> Families:
    return Families(read_packaged(files(__package__) / "families"))


def _own_slots(family: str, definition: Definition) -> Iterable[Slot]:
    counts = {patterns.BLOCK: "depth", **definition.get("counts", {})}
    for pattern, shape in definition.get("shapes", {}).items():
        with under("families", family, "shapes", pattern):
            names = [name for [name] in patterns.expand(pattern)]
            for name in names:
                patterns.check_writable(name)
        for name in names:
            counted = tuple((each, counts.get(each, each)) for each in patterns.letters(name))
            yield Slot(name, tuple(shape.split()), counted, definition.get("tied", {}).get(name))


def _under(prefix: str, slot: Slot, same: Mapping[str, str], stack: str) -> Slot:
    return replace(
        slot,
        name=prefix + slot.name,
        sizes=tuple(same.get(prefix + size, prefix + size) for size in slot.sizes),
        counts=tuple((letter, prefix + fact) for letter, fact in slot.counts),
        tied_to=slot.tied_to and prefix + slot.tied_to,
        scope=prefix + slot.scope,
        early=slot.early and prefix == stack,
        follows=tuple(prefix + name for name in slot.follows),
    )


def _marked(slot: Slot, definition: Definition) -> Slot:
    def among(globs: Iterable[str]) -> bool:
        return any(fnmatchcase(slot.name, glob) for glob in globs)

    follows = [names for glob, names in definition.get("follows", {}).items() if among([glob])]
    return replace(
        slot,
        spare=slot.spare or among(definition.get("spare", [])),
        early=slot.early or among(definition.get("early", [])),
        follows=tuple(follows[0]) if follows else slot.follows,
    )

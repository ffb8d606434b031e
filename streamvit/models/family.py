"""The families of models and their canonical tensors, as `families.toml` defines them."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from streamvit.models.patterns import expand

FAMILIES = ("vit", "clip", "llama", "llava", "text")  # The others are only parts of these.


@dataclass(frozen=True, slots=True)
class Slot:
    """A canonical tensor, or one for each block."""

    name: str
    sizes: tuple[str, ...]  # The facts that its shape states.
    shares: str | None  # The tensor that it may be tied to.
    scope: str = ""  # The prefix of its part, which its facts have too.
    spare: bool = False
    early: bool = False
    follows: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    slots: Mapping[str, Slot]
    parts: Mapping[str, str]  # The family under each prefix.
    tower: str | None
    stack: str

    def __str__(self) -> str:
        return self.name

    @cached_property
    def scopes(self) -> list[str]:
        return list(dict.fromkeys(["", *(slot.scope for slot in self.slots.values())]))


@cache
def _definitions() -> Mapping[str, Any]:
    return tomllib.loads((files(__package__) / "families.toml").read_text("utf-8"))


@cache
def family_of(model: str) -> Family:
    definition = _definitions()[model]
    slots = [
        Slot(name, tuple(shape.split()), definition.get("tied", {}).get(name))
        for pattern, shape in definition.get("shapes", {}).items()
        for [name] in expand(pattern)
    ]
    parts = definition.get("include", {})
    for prefix, part in parts.items():
        same = definition.get("same", {})
        slots += [_under(prefix, slot, same) for slot in family_of(part).slots.values()]
    return Family(
        model,
        {slot.name: _marked(slot, definition) for slot in slots},
        {prefix: part for prefix, part in parts.items() if prefix},
        definition.get("tower"),
        definition.get("stack", ""),
    )


def _under(prefix: str, slot: Slot, same: Mapping[str, str]) -> Slot:
    return replace(
        slot,
        name=prefix + slot.name,
        sizes=tuple(same.get(prefix + size, prefix + size) for size in slot.sizes),
        shares=slot.shares and prefix + slot.shares,
        scope=prefix + slot.scope,
        follows=tuple(prefix + name for name in slot.follows),
    )


def _marked(slot: Slot, definition: Mapping[str, Any]) -> Slot:
    def among(globs: Iterable[str]) -> bool:
        return any(fnmatchcase(slot.name, glob) for glob in globs)

    follows = [names for glob, names in definition.get("follows", {}).items() if among([glob])]
    return replace(
        slot,
        spare=slot.spare or among(definition.get("spare", [])),
        early=slot.early or among(definition.get("early", [])),
        follows=tuple(follows[0]) if follows else slot.follows,
    )

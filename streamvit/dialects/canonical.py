"""The canonical models, as `models.toml` defines them."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

from streamvit.dialects.patterns import expand

# What is known of a model, such as "vision.width" or "heads".
Facts = Mapping[str, int | float | str]


@dataclass(frozen=True)
class Slot:
    """A canonical tensor, or one for each block."""

    name: str
    sizes: tuple[str, ...]  # The facts that its shape states.
    spare: bool
    shares: str | None  # The tensor that it may be tied to.
    scope: str = ""  # The prefix of its part, which its facts have too.


@cache
def _definitions() -> Mapping[str, Any]:
    return tomllib.loads((files(__package__) / "models.toml").read_text("utf-8"))


@cache
def slots_of(model: str) -> Mapping[str, Slot]:
    definition = _definitions()[model]
    spare = {name for pattern in definition.get("spare", []) for [name] in expand(pattern)}
    ties = definition.get("tied", {})
    slots = [
        Slot(name, tuple(shape.split()), name in spare, ties.get(name))
        for pattern, shape in definition.get("shapes", {}).items()
        for [name] in expand(pattern)
    ]
    for prefix, part in definition.get("include", {}).items():
        slots += [
            _under(prefix, slot, definition.get("same", {})) for slot in slots_of(part).values()
        ]
    return {slot.name: slot for slot in slots}


def _under(prefix: str, slot: Slot, same: Mapping[str, str]) -> Slot:
    return replace(
        slot,
        name=prefix + slot.name,
        sizes=tuple(same.get(prefix + size, prefix + size) for size in slot.sizes),
        shares=slot.shares and prefix + slot.shares,
        scope=prefix + slot.scope,
    )

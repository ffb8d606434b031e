"""The canonical models, as `models.toml` defines them."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from streamvit.dialects.patterns import expand

# What is known of a model, such as "vision.width" or "heads".
Facts = Mapping[str, int | float | str]


@dataclass(frozen=True)
class Slot:
    """A canonical tensor, or one for each block."""

    name: str
    sizes: tuple[str, ...]
    spare: bool
    tied_to: str | None
    scope: str = ""  # The prefix of its part, which its facts have too.


@cache
def slots_of(model: str) -> Mapping[str, Slot]:
    definition = tomllib.loads((files(__package__) / "models.toml").read_text("utf-8"))[model]
    spare = {name for pattern in definition.get("spare", []) for [name] in expand(pattern)}
    ties: dict[str, str] = {}
    for one, other in definition.get("tied", []):
        ties |= {one: other, other: one}
    slots = [
        Slot(name, tuple(shape.split()), name in spare, ties.get(name))
        for pattern, shape in definition.get("shapes", {}).items()
        for [name] in expand(pattern)
    ]
    for prefix, part in definition.get("include", {}).items():
        slots += [_under(prefix, slot) for slot in slots_of(part).values()]
    return {slot.name: slot for slot in slots}


def _under(prefix: str, slot: Slot) -> Slot:
    tied_to = slot.tied_to and prefix + slot.tied_to
    return replace(slot, name=prefix + slot.name, tied_to=tied_to, scope=prefix + slot.scope)

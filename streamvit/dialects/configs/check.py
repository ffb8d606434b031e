"""Hold what a config says against what the tensors show, and learn the rest from it."""

import re
from collections.abc import Iterator

from streamvit.dialects.configs import Stated
from streamvit.errors import ConfigError
from streamvit.models.model import Geometry, Model, split_fact

# The settings that a config may leave to its library. Sizes are the tensors' to tell.
_DEFAULTED = (
    *("activation", "epsilon", "eos_token", "gate_activation", "rms_epsilon", "rope_theta"),
    *("context", "projector_activation", "feature_layer", "feature_tokens", "image_token"),
    *("tied", "merged_side", "pooled_tokens"),
)
_OF_HEADS = ("heads", "head_width")


def learn_config(
    stated: Stated, name: str, model: Model, geometry: Geometry, *, is_edited: bool
) -> list[str]:
    """Learn a config's facts, and return warnings. With `is_edited`, blocks may be left out."""
    warnings = []
    for fact, value in stated.facts.items():
        (scope, kind), found = split_fact(fact), geometry.get(fact)
        if is_edited and kind == "depth" and type(value) is int and 0 < (found or 0) < value:
            warnings.append(f"The model is left with {found} of its {value} blocks.")
        elif scope in model.scopes:
            geometry.learn(fact, value, name)
    for fact, value in stated.defaults.items():
        scope, kind = split_fact(fact)
        if kind in _DEFAULTED and scope in model.scopes and geometry.get(fact) is None:
            geometry.learn(fact, value, name)
    for fact, value in list(_default_heads(stated, model, geometry)):
        geometry.learn(fact, value, name)
    if not is_edited:
        _check_presences(stated, name, model)
    return warnings


def _default_heads(stated: Stated, model: Model, geometry: Geometry) -> Iterator[tuple[str, int]]:
    """Yield the library's default heads, unless its config is wrong about the width."""
    for scope in sorted(model.scopes):
        width = geometry.get(f"{scope}width")
        said = stated.facts.get(f"{scope}width", stated.defaults.get(f"{scope}width"))
        if said is None or said != width or geometry.get(f"{scope}heads"):
            continue
        # A library has a default for the one or for the other.
        fact = next((scope + each for each in _OF_HEADS if scope + each in stated.defaults), None)
        if fact and geometry.get(fact) is None and width % stated.defaults[fact] == 0:
            yield fact, stated.defaults[fact]


def _check_presences(stated: Stated, name: str, model: Model) -> None:
    for tensor, is_there in stated.presences.items():
        slot = model.family.slots.get(re.sub(r"\.\d+\.", ".{i}.", tensor))
        if slot and slot.scope in model.scopes and is_there != (tensor in model.headers):
            raise ConfigError(
                f"The model has {'a' if is_there else 'no'} {tensor} according to {name}, and its "
                "tensors say otherwise. Check that they belong to one model."
            )

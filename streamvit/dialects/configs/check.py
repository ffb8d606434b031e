"""Hold a config against a model: learn what the tensors do not show, and refuse a gap in it."""

import re
from collections.abc import Iterator, Sequence

from streamvit.dialects.configs import GapError, Stated
from streamvit.errors import ConfigError
from streamvit.ledger import Ledger
from streamvit.models.model import Geometry, Model, split_fact
from streamvit.models.positions import ASK_FOR_GRID

# The settings that a config may leave to its library. Sizes are the tensors' to tell.
_DEFAULTED = (
    *("activation", "epsilon", "eos_token", "gate_activation", "rms_epsilon", "rope_theta"),
    *("context", "projector_activation", "feature_layer", "feature_tokens", "image_token"),
    *("tied", "merged_side", "pooled_tokens"),
)
_OF_HEADS = ("heads", "head_width")


def learn_config(
    stated: Stated, name: str, model: Model, geometry: Geometry, remarks: Ledger, *, is_edited: bool
) -> None:
    """Learn a config's facts. With `is_edited`, blocks may be left out."""
    for fact, value in stated.facts.items():
        (scope, kind), found = split_fact(fact), geometry.get(fact)
        if is_edited and kind == "depth" and type(value) is int and 0 < (found or 0) < value:
            remarks.warn(f"The model is left with {found} of its {value} blocks.")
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


def check_gaps(model: Model, needed: Sequence[str]) -> None:
    """Refuse to write a config without heads or an image size, where it needs those."""
    unknown = [fact for fact in needed if fact not in model.facts]
    if scopes := [scope for scope, name in map(split_fact, unknown) if name == "heads"]:
        main = model.family.tower or ""
        example = ",".join("N" if scope == main else f"{scope[:-1]}=N" for scope in scopes)
        raise GapError(
            f"the number of heads, which the weights do not show. Give it with --heads {example}."
        )
    if any(fact.endswith("image_size") for fact in unknown):
        raise GapError(f"the image size, and the source's grid is not square. {ASK_FOR_GRID}")

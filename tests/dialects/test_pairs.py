"""Every ordered pair of dialects, there and back."""

from itertools import permutations

import numpy as np
import pytest
from safetensors.numpy import load_file

import streamvit
from streamvit.dialects.catalogue import built_in, targets
from tests.support.checkpoints import (
    clip,
    llava,
    mae_pretraining,
    read,
    save,
    timm_vit,
    within,
)

pytestmark = pytest.mark.slow

SCALES = {f"blocks.{block}.ls{number}.gamma": (12,) for block in (0, 1) for number in (1, 2)}
FC_NORM = {"fc_norm.weight": (12,), "fc_norm.bias": (12,)}
MODELS = {
    "classifier": timm_vit(),
    "mean-pooled": {
        name: value
        for name, value in timm_vit(pos_embed=(1, 16, 12), **FC_NORM).items()
        if not name.startswith(("cls_token", "norm."))
    },
    "registers": timm_vit(reg_token=(1, 2, 12), pos_embed=(1, 19, 12), **SCALES),
    "mae": mae_pretraining(),
    "clip": clip(),
    "tower": within("visual.", clip()),
    "llava": llava(),
}
VITS = "aitemplate big-vision hf jax mae mindspore mmpretrain mmseg timesformer timm torchvision"
TOWERS = "hf mmpretrain mmseg open-clip openai-clip timesformer timm"
# A model must go there and back between any two that hold it, and any other must refuse it.
HELD_BY = {
    "classifier": VITS.split(),
    "mean-pooled": ["aitemplate", "mmpretrain", "timm"],
    "registers": ["hf", "timm"],
    "mae": VITS.split(),
    "clip": [*TOWERS.split(), "mindspore"],
    "tower": TOWERS.split(),
    "llava": ["hf", "mindspore", "mlx"],
}
# These keep only the tower of a CLIP, so it then goes where a tower does.
TAKE_THE_TOWER = {"mmpretrain", "mmseg", "timm"}
REFUSAL = "has no |which this model lacks"
# A GGUF needs a config and a format of its own, and tests/targets/gguf takes it there and back.
TARGETS = [name for name in targets(built_in()) if name != "gguf"]


def options(target):
    heads = None if target == "openai-clip" else 1  # Its heads are always 64 wide.
    settings = "decoder=keep" if target == "mae" else None
    # A bare CLIP does not show its activation, which some targets fix.
    return {"target": target, "heads": heads, "set": settings, "accept": "unstated-settings"}


def same_name(one, other):
    """A model that loses its head or its text tower may lose a prefix with it."""
    return one == other or one.endswith(f".{other}")


def first_tokens(weights):
    """What enters the blocks for a black picture, in timm's names."""
    own = [weights[name][0] for name in ("cls_token", "reg_token") if name in weights]
    tokens = np.concatenate([*own, np.zeros((16, 12))])
    rows = weights["pos_embed"][0]
    tokens[-len(rows) :] += rows
    return tokens


def holders(model, saved_by):
    return HELD_BY["tower" if model == "clip" and saved_by in TAKE_THE_TOWER else model]


def convert(source, output, target):
    return streamvit.convert(source, output, overwrite=True, **options(target))


@pytest.mark.parametrize("target", TARGETS)
def test_a_dialect_refuses_the_models_that_it_cannot_hold(target):
    for model in (model for model in MODELS if target not in HELD_BY[model]):
        with pytest.raises(streamvit.Error, match=REFUSAL):
            read(MODELS[model], **options(target))


@pytest.mark.parametrize(("home", "away"), list(permutations(TARGETS, 2)))
def test_what_both_hold_returns_and_the_rest_is_reported(home, away):
    for model in (model for model in MODELS if home in HELD_BY[model]):
        start = read(MODELS[model], **options(home))
        if away not in holders(model, home):
            with pytest.raises(streamvit.Error, match=REFUSAL):
                convert(save(start), "away.safetensors", away)
            continue
        there = convert(save(start), "away.safetensors", away)
        if home not in holders(model, away):
            with pytest.raises(streamvit.Error, match=REFUSAL):
                convert("away.safetensors", "back.safetensors", home)
            continue
        back = convert("away.safetensors", "back.safetensors", home)
        assert back.dropped.keys() <= there.generated.keys()

        end, moved = load_file("back.safetensors"), set()
        for name in start.keys() - there.dropped.keys():
            [twin] = [name] if name in end else [each for each in end if same_name(name, each)]
            if end[twin].dtype != start[name].dtype:
                assert away == "aitemplate"
            expected = start[name].astype(end[twin].dtype)
            if end[twin].shape != expected.shape or end[twin].tobytes() != expected.tobytes():
                assert any("tokens before the patches" in how for how in there.changed.values())
                assert any(word in name for word in ("pos", "cls", "class_", "reg"))
                moved.add(name)
        if moved:  # Each token must have the same sum with its row.
            before, after = (read(each, target="timm") for each in (start, end))
            np.testing.assert_allclose(first_tokens(after), first_tokens(before), atol=4e-3)
        assert len(end) == len(start) - len(there.dropped) + len(back.generated)

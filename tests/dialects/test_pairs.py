"""Every ordered pair of dialects, there and back."""

from itertools import permutations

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
CLIPS = {"open-clip", "openai-clip"}
WITHOUT_A_PRE_NORM = {"aitemplate", "big-vision", "jax", "mae", "torchvision"}


def options(target):
    return {"target": target, "heads": 1, "set": "decoder=keep" if target == "mae" else None}


def same_name(one, other):
    """A model that loses its head or its text tower may lose a prefix with it."""
    return one == other or one.endswith(f".{other}")


@pytest.mark.parametrize(("home", "away"), list(permutations(targets(built_in()), 2)))
def test_what_both_hold_returns_and_the_rest_is_reported(home, away):
    trips = 0
    for model in MODELS.values():
        try:
            start = read(model, **options(home))
            there = streamvit.convert(
                save(start), "away.safetensors", overwrite=True, **options(away)
            )
        except streamvit.Error as error:
            assert any(words in str(error) for words in ("has no ", "which this model lacks"))  # noqa: PT017
            continue
        try:
            back = streamvit.convert(
                "away.safetensors", "back.safetensors", overwrite=True, **options(home)
            )
        except streamvit.Error:
            # Only for a model that has lost a part which its home needs.
            assert there.dropped
            continue
        trips += 1
        assert back.dropped.keys() <= there.generated.keys()

        end = load_file("back.safetensors")
        for name in start.keys() - there.dropped.keys():
            [twin] = [name] if name in end else [each for each in end if same_name(name, each)]
            if end[twin].dtype != start[name].dtype:
                assert away == "aitemplate"
            expected = start[name].astype(end[twin].dtype)
            if end[twin].shape != expected.shape or end[twin].tobytes() != expected.tobytes():
                assert any("tokens before the patches" in how for how in there.changed.values())
                assert any(word in name for word in ("pos", "cls", "class_", "reg"))
        assert len(end) == len(start) - len(there.dropped) + len(back.generated)

    apart = {home, away} & CLIPS and {home, away} & WITHOUT_A_PRE_NORM
    assert (trips == 0) == bool(apart)

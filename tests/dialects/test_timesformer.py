import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

import streamvit
from tests.support.checkpoints import (
    assert_same,
    clip,
    filled,
    read,
    refusal,
    save,
    timm_vit,
    under,
    within,
    without,
)

SPELLINGS = {
    "class_embedding": "cls_token",
    "positional_embedding": "pos_embed",
    "conv1": "patch_embed.proj",
    "ln_post": "norm",
    "transformer.resblocks": "blocks",
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "ln_1": "norm1",
    "ln_2": "norm2",
    "c_fc": "fc1",
    "c_proj": "fc2",
}


def tower(depth=2):
    expected = {}
    for name, value in within("visual.", clip(depth)).items():
        for old, new in SPELLINGS.items():
            name = name.replace(old, new)
        expected[name] = value
    del expected["proj"]
    return expected | {
        "cls_token": expected["cls_token"][None, None],
        "pos_embed": expected["pos_embed"][None],
    }


@pytest.mark.parametrize("depth", [2, 24])
@pytest.mark.parametrize("prefix", ["", "visual.", "module.visual."])
def test_a_lone_tower_is_unprefixed(prefix, depth):
    source = save(under(prefix, within("visual.", clip(depth))))
    report = streamvit.convert(source, "out.npz", target="timesformer")
    assert_same(dict(np.load("out.npz")), tower(depth))
    assert list(report.dropped) == [f"{prefix}proj"]
    assert "--frames" in " ".join(report.notes)


def test_a_whole_clip_is_lavilas_whole_model():
    expected = under("visual.", tower()) | without(clip(), "visual.")
    expected["image_projection"] = clip()["visual.proj"]
    assert_same(read(clip(), target="timesformer"), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_frames_generates_the_temporal_weights(dtype):
    new = {"temporal_embed": np.zeros((1, 4, 12))}
    for block in ("blocks.0.", "blocks.1."):
        new |= under(
            block,
            {
                "timeattn.qkv.weight": np.zeros((36, 12)),
                "timeattn.qkv.bias": np.zeros(36),
                "timeattn.proj.weight": np.ones((12, 12)),
                "timeattn.proj.bias": np.zeros(12),
                "norm3.weight": np.ones(12),
                "norm3.bias": np.zeros(12),
            },
        )
    source = save({name: each.astype(dtype) for name, each in within("visual.", clip()).items()})
    report = streamvit.convert(source, "out.npz", target="timesformer", frames=4)
    expected = {name: value.astype(dtype) for name, value in (tower() | new).items()}
    assert_same(dict(np.load("out.npz")), expected)
    assert report.generated.keys() == new.keys()


@given(
    before=st.integers(1, 40),
    frames=st.integers(1, 90),
    inflate=st.sampled_from([None, "bilinear", "nearest", "interp", "zeros"]),
)
def test_embeddings_are_resized_as_torch_does(before, frames, inflate):
    weights = filled(dict.fromkeys(["v.temporal_embed", "prompt_embed", "other"], (1, before, 5)))
    result = read(weights, frames=frames, inflate=inflate)
    np.testing.assert_array_equal(result.pop("other"), weights["other"])
    for name, found in result.items():
        old = torch.from_numpy(weights[name])
        if frames <= before or inflate == "zeros":
            expected = torch.cat([old, torch.zeros(1, frames, 5)], dim=1)[:, :frames]
        else:
            mode = "nearest" if inflate in ("nearest", "interp") else "bilinear"
            expected = interpolate(old[None], (frames, 5), mode=mode)[0]
        torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("inflate", ["bilinear", "nearest", "zeros"])
def test_with_a_target_too_and_in_the_sources_dtype(inflate):
    written = read(clip(), target="timesformer", frames=2, dtype="bf16")
    resized = read(written, target="timesformer", frames=5, inflate=inflate)[
        "visual.temporal_embed"
    ]
    assert (resized.shape, resized.dtype.name) == ((1, 5, 12), "bfloat16")


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        (timm_vit(), {"frames": 4}, "add --target timesformer"),
        (timm_vit(), {"frames": 4, "target": "timm"}, "add --target timesformer"),
        (timm_vit(), {"inflate": "zeros"}, "--inflate needs --frames"),
        (timm_vit(), {"frames": 0}, "whole number"),
        (filled({"temporal_embed": (4, 12)}), {"frames": 8}, "[1, frames, width]"),
        (timm_vit(temporal_embed=(1, 4, 12)), {"target": "timesformer"}, "timeattn.qkv.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(weights, options, cause):
    assert cause in refusal(save(weights), **options)

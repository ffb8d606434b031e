import numpy as np
import pytest
import scipy.ndimage
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

import streamvit
from tests.support.checkpoints import (
    assert_same,
    jax_vit,
    llava,
    read,
    refusal,
    save,
    timm_vit,
    under,
    without,
)

IN_TORCH = {
    "bicubic": {"mode": "bicubic"},
    "bicubic-antialias": {"mode": "bicubic", "antialias": True},
    "bicubic-aligned": {"mode": "bicubic", "align_corners": True},
    "bilinear": {"mode": "bilinear"},
    "bilinear-aligned": {"mode": "bilinear", "align_corners": True},
}
GRIDS = st.tuples(st.integers(1, 40), st.integers(1, 40))


def in_torch(rows, old, new, method):
    grid = torch.from_numpy(rows).reshape(1, *old, -1).permute(0, 3, 1, 2)
    return interpolate(grid, new, **IN_TORCH[method]).flatten(2)[0].T.numpy()


@given(old=GRIDS, new=GRIDS, method=st.sampled_from(list(IN_TORCH)), registers=st.integers(0, 3))
def test_each_method_agrees_with_torch_and_keeps_the_prefix_rows(old, new, method, registers):
    prefix = 1 + registers
    extra = {"reg_token": (1, registers, 12)} if registers else {}
    weights = timm_vit(1, pos_embed=(1, prefix + old[0] * old[1], 12), **extra)
    result = read(weights, image_size=[4 * side for side in new], grid=old, resize=method)
    [before], [after] = weights.pop("pos_embed"), result.pop("pos_embed")
    assert_same(result, weights)
    np.testing.assert_array_equal(after[:prefix], before[:prefix])
    expected = in_torch(before[prefix:], old, new, method)
    np.testing.assert_allclose(after[prefix:], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("target", ["jax", "big-vision"])
def test_jax_zooms_as_scipy(target):
    grid = timm_vit()["pos_embed"][0, 1:].reshape(4, 4, 12)
    [found] = without(
        read(timm_vit(), target=target, heads=3, image_size=28), "cls", "/kernel", "/bias", "/scale"
    ).values()
    expected = scipy.ndimage.zoom(grid, (7 / 4, 7 / 4, 1), order=1).reshape(49, 12)
    np.testing.assert_allclose(found[0, -49:], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("stored", "dtype"), [("f2", None), ("f2", "fp32"), ("f4", "fp16"), ("f8", None)]
)
def test_values_are_rounded_once_after_resizing(stored, dtype):
    weights = {name: value.astype(stored) for name, value in timm_vit().items()}
    [found] = read(weights, target="mae", image_size=24, dtype=dtype)["pos_embed"]
    assert found.dtype == {None: stored, "fp32": "f4", "fp16": "f2"}[dtype]
    exact = in_torch(weights["pos_embed"][0, 1:].astype("f8"), (4, 4), (6, 6), "bicubic")
    np.testing.assert_allclose(found[1:], exact, atol=1e-5, rtol=2**-11 * (found.itemsize == 2))


def test_any_region_of_a_resized_table_and_from_a_deflated_file():
    np.savez_compressed("in.npz", **jax_vit())
    [lazy] = [each for each in streamvit.stream("in.npz", image_size=36) if "pos" in each.name]
    streamvit.convert("in.npz", "out.npz", image_size=36)
    whole = np.load("out.npz")[lazy.name]
    np.testing.assert_array_equal(lazy[0, 5:70:3, 2:9].numpy(), whole[0, 5:70:3, 2:9])


def test_without_a_target_wrapped_names_and_strangers_stay():
    weights = under("module.", timm_vit()) | {"centre": np.ones(3)}
    result = read(weights, image_size=8)
    assert result.pop("module.pos_embed").shape == (1, 5, 12)
    assert_same(result, without(weights, "pos_embed"))


def test_the_same_size_changes_nothing():
    assert not streamvit.convert(save(timm_vit()), "out.npz", target="timm", image_size=16).changed


def test_llavas_tower_is_resized():
    assert read(llava(), target="mindspore", image_size=12)[
        "vision_encoder.positional_embedding"
    ].shape == (10, 8)


def test_an_open_grid_converts_while_nothing_depends_on_it():
    weights = timm_vit(pos_embed=(1, 13, 12))
    np.testing.assert_array_equal(read(weights, target="mmseg")["pos_embed"], weights["pos_embed"])


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (13, {"target": "big-vision", "heads": 3}, "--grid"),
        (13, {"target": "torchvision"}, "square"),
        (13, {"image_size": 16, "grid": "5x5"}, "Check --grid"),
        (17, {"image_size": 18}, "such as 16x16"),
        (17, {"image_size": 40_000}, "limit"),
        (17, {"image_size": "big"}, "224x320"),
        (17, {"image_size": 0}, "from 1"),
        (17, {"image_size": 8, "resize": "lanczos"}, "bicubic-antialias"),
        (17, {"resize": "bicubic"}, "--resize needs --image-size"),
    ],
)
def test_refusals(rows, options, cause):
    assert cause in refusal(save(timm_vit(pos_embed=(1, rows, 12))), **options)

"""--image-size, from the source's positions to the output's side files."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

import streamvit
from tests.support.checkpoints import assert_same, filled, read, refusal, save, timm_vit, without
from tests.support.frameworks import from_torch
from tests.support.transformers import config_in, folder_of, loaded_as_it_says, new_llava, result_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("tokens", "prefix"),
    [
        ({}, 0),
        ({"cls_token": (1, 1, 12)}, 0),
        ({"cls_token": (1, 1, 12)}, 1),
        ({"cls_token": (1, 1, 12), "reg_token": (1, 4, 12)}, 0),
        ({"cls_token": (1, 1, 12), "reg_token": (1, 4, 12)}, 5),
    ],
)
def test_positions_are_resized_on_request_and_keep_their_prefix_rows(tokens, prefix):
    weights = without(timm_vit(pos_embed=(1, prefix + 16, 12)), "cls_token") | filled(tokens)
    source = save(weights)
    assert_same(read(source, target="timm"), weights)

    [before], [after] = weights["pos_embed"], read(source, image_size=24)["pos_embed"]
    np.testing.assert_array_equal(after[:prefix], before[:prefix])
    grid = torch.from_numpy(before[prefix:]).T.reshape(1, 12, 4, 4)
    resized = nn.functional.interpolate(grid, (6, 6), mode="bicubic", antialias=True)
    np.testing.assert_allclose(after[prefix:], from_torch(resized).reshape(12, 36).T, atol=1e-5)


def test_an_ambiguous_grid_is_refused():
    source = save(timm_vit(pos_embed=(1, 13, 12)))
    assert "--grid" in refusal(source, image_size=16)
    assert read(source, image_size=16, grid="3x4")["pos_embed"].shape == (1, 17, 12)


@pytest.mark.parametrize("target", [None, "timm", "big-vision"])
def test_resized_positions_are_rounded_once(target):
    narrow = {name: each.astype(ml_dtypes.bfloat16) for name, each in timm_vit().items()}
    options = {"image_size": 28, "target": target, "heads": 3}
    exact, found = (read(narrow, dtype=each, **options) for each in ("fp32", "fp16"))
    for name, values in exact.items():
        np.testing.assert_array_equal(found[name], values.astype("float16"), name)


@pytest.mark.parametrize("target", ["hf", None])
@pytest.mark.parametrize("is_nested", [False, True])
def test_all_that_depends_on_the_image_size_follows(target, is_nested):
    folder_of(new_llava())
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    pictures.save_pretrained("in")
    if is_nested:
        nested = {"image_processor": config_in("in", "preprocessor_config.json"), "patch_size": 4}
        Path("in/processor_config.json").write_text(json.dumps(nested))
        os.remove("in/preprocessor_config.json")
    streamvit.convert("in", "out/", target=target, image_size=24, strict=True)
    pixels = transformers.CLIPImageProcessorPil.from_pretrained("out")(Image.new("RGB", (50, 70)))
    assert (pixels.pixel_values[0].shape, config_in()["image_seq_length"]) == ((3, 24, 24), 36)
    assert result_of(loaded_as_it_says(), 24).isfinite().all()

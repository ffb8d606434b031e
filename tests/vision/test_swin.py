"""The manual's recipe for Swin, a model that streamvit does not know, by forward pass."""

import pytest
import timm
import transformers
from timm.models.swin_transformer import SwinTransformer

import streamvit
from tests.support.models import (
    assert_close,
    download,
    images,
    loaded,
    pretrained,
    randomised,
    saved,
)
from tests.support.recipes import example

# The last stage still has four windows, so that the shifted ones are tried in every stage.
SIZE = 64
SHARED = {"patch_size": 2, "window_size": 2, "embed_dim": 8}
SHARED |= {"depths": [2, 2, 3, 2], "num_heads": [1, 2, 4, 8]}
CONFIG = transformers.SwinConfig(image_size=SIZE, num_labels=5, **SHARED)


def new_in_timm():
    return SwinTransformer(img_size=SIZE, num_classes=5, **SHARED)


def test_from_transformers_to_timm():
    model = randomised(transformers.SwinForImageClassification(CONFIG))
    model.save_pretrained("swin-hf")
    streamvit.convert("swin-hf/", "swin.pth", recipe=example("swin.toml"), strict=True)
    assert_close(loaded(new_in_timm(), "swin.pth")(images(SIZE)), model(images(SIZE)).logits)


def test_from_timm_to_transformers():
    model = randomised(new_in_timm())
    CONFIG.save_pretrained("swin-hf")
    options = {"recipe": example("swin.toml"), "reverse": True, "config": "swin-hf/"}
    streamvit.convert(saved(model), "out/", strict=True, **options)
    back = pretrained(transformers.SwinForImageClassification, "out")
    assert_close(back(images(SIZE)).logits, model(images(SIZE)))


@pytest.mark.network
def test_the_released_swin_tiny():
    folder = download("microsoft/swin-tiny-patch4-window7-224")
    options = {"recipe": example("swin.toml"), "drop": "*.relative_position_index"}
    streamvit.convert(folder, "swin.pth", strict=True, **options)
    model = loaded(timm.create_model("swin_tiny_patch4_window7_224"), "swin.pth")
    original = transformers.SwinForImageClassification.from_pretrained(folder)
    assert_close(model(images(224)), original(images(224)).logits, 1e-4)

"""Public models, from transformers into each library that can hold them."""

from dataclasses import replace

import open_clip
import pytest
import timm
import torch
import transformers
from huggingface_hub import snapshot_download

import streamvit
from tests.support.models import assert_close, download, frozen, images, loaded, pretrained
from tests.support.transformers import loaded_as_it_says
from tests.vision.consumers import CLASS_TOKEN, NEW, Shape, logits, new_mmpretrain, new_timm
from tests.vision.folders import PICTURE, from_timm, timms_pixels, transformers_pixels

pytestmark = pytest.mark.network

BASE = Shape(image=224, patch=16, width=768, depth=12, heads=12, classes=1000, epsilon=1e-12)
IMAGES = torch.nn.functional.interpolate(images(14), 224, mode="bicubic")
TOLERANCE = 2e-4
LIBRARIES = ["timm", "torchvision", "mmseg", "mmpretrain"]


@pytest.fixture(scope="module")
def vit():
    folder = download("google/vit-base-patch16-224")
    model = pretrained(transformers.ViTForImageClassification, folder)
    return folder, CLASS_TOKEN["hf"](model, IMAGES), logits(model, IMAGES)


@pytest.fixture(scope="module")
def mae():
    folder = download("facebook/vit-mae-base")
    model = pretrained(transformers.ViTMAEForPreTraining, folder, mask_ratio=0.0)
    return folder, model.vit(IMAGES).last_hidden_state[:, 0]


@pytest.mark.parametrize("library", LIBRARIES)
def test_vit_base(vit, library):
    folder, token, expected = vit
    streamvit.convert(folder, "out.pth", target=library)
    model = loaded(NEW[library](BASE), "out.pth")
    assert_close(CLASS_TOKEN[library](model, IMAGES), token, TOLERANCE)
    if library != "mmseg":
        assert_close(model(IMAGES), expected, TOLERANCE)


def test_vit_base_through_jax_and_back_to_transformers(vit):
    folder, _, expected = vit
    streamvit.convert(folder, "out.npz", target="jax")
    model = frozen(new_timm(BASE))
    model.load_pretrained("out.npz")
    assert_close(model(IMAGES), expected, TOLERANCE)

    streamvit.convert("out.npz", "back/", target="hf", set=["activation=gelu", "epsilon=1e-12"])
    back = pretrained(transformers.AutoModelForImageClassification, "back")
    assert_close(logits(back, IMAGES), expected, TOLERANCE)


@pytest.mark.parametrize("library", LIBRARIES)
def test_vit_mae_base(mae, library):
    folder, token = mae
    model = frozen(NEW[library](replace(BASE, classes=0)))
    report = streamvit.load_into(model, folder, target=library)
    assert all(name.startswith("decoder.") for name in report.dropped)
    assert_close(CLASS_TOKEN[library](model, IMAGES), token, TOLERANCE)


def test_vit_mae_base_to_metas_names_and_back(mae):
    folder, _ = mae
    streamvit.convert(folder, "mae.pth", target="mae", set="decoder=keep")
    streamvit.convert("mae.pth", "back/", target="hf", heads="12,decoder=16", set="epsilon=1e-12")
    noise = torch.rand(2, 196, generator=torch.Generator().manual_seed(0))
    before, after = (
        pretrained(transformers.AutoModelForPreTraining, each)(IMAGES, noise=noise).logits
        for each in (folder, "back")
    )
    assert_close(after, before, TOLERANCE)


def test_dinov2_small():
    folder = download("facebook/dinov2-small")
    # At 224 pixels, transformers resizes the positions itself.
    expected = pretrained(transformers.Dinov2Model, folder)(IMAGES).last_hidden_state

    model = timm.create_model("vit_small_patch14_dinov2", img_size=224).eval()
    streamvit.load_into(model, folder, target="timm", image_size=224, resize="bicubic")
    assert_close(model.forward_features(IMAGES), expected, TOLERANCE)

    small = Shape(image=224, patch=14, width=384, depth=12, heads=6, classes=0)
    model = new_mmpretrain(small, layer_scale_init_value=1.0).eval()
    streamvit.load_into(model, folder, target="mmpretrain", image_size=224)
    assert_close(CLASS_TOKEN["mmpretrain"](model, IMAGES), expected[:, 0], TOLERANCE)

    streamvit.convert(folder, "hf/", target="hf", image_size=224)
    resized = pretrained(transformers.Dinov2Model, "hf")
    assert resized.config.image_size == 224
    assert_close(resized(IMAGES).last_hidden_state, expected, TOLERANCE)

    with pytest.raises(streamvit.Error, match=r"no place for .*layer_scale1"):
        streamvit.stream(folder, target="torchvision")


def with_its_tokenizer(name):
    patterns = ["*.json", "*.model", "merges.txt", "model.safetensors"]
    return snapshot_download(name, allow_patterns=patterns)


def test_siglip_base_as_a_folder_of_timm_and_of_open_clip():
    folder = with_its_tokenizer("google/siglip-base-patch16-224")
    texts = ["A photo of 2 cats!", "blurred, coloured squares"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, padding="max_length", return_tensors="pt").input_ids
    expected = loaded_as_it_says(folder)(ids, transformers_pixels(folder))
    picture = expected.vision_model_output.pooler_output

    streamvit.convert(folder, "timm/", target="timm", strict=True)
    tower = from_timm("timm")
    assert_close(tower(timms_pixels(tower)), picture, TOLERANCE)

    streamvit.convert(folder, "both/", target="open-clip", strict=True)
    model, _, prepare = open_clip.create_model_and_transforms("local-dir:both")
    pixels, words = prepare(PICTURE)[None], open_clip.get_tokenizer("local-dir:both")(texts)
    assert torch.equal(words, ids)
    assert_close(frozen(model).encode_image(pixels), picture, TOLERANCE)
    assert_close(model.encode_text(words), expected.text_model_output.pooler_output, TOLERANCE)
    assert_close(model.get_logits(pixels, words)[0], expected.logits_per_image, TOLERANCE)


def test_smolvlms_language_model_alone():
    folder = with_its_tokenizer("HuggingFaceTB/SmolVLM-256M-Instruct")
    streamvit.convert(folder, "out/", part="language", strict=True)
    ids, same = (
        transformers.AutoTokenizer.from_pretrained(each)("The capital of France is").input_ids
        for each in (folder, "out")
    )
    assert ids == same
    whole = pretrained(transformers.AutoModelForImageTextToText, folder, dtype=torch.float32)
    alone = pretrained(transformers.AutoModelForCausalLM, "out", dtype=torch.float32)
    assert_close(alone(torch.tensor([ids])).logits, whole(torch.tensor([ids])).logits)

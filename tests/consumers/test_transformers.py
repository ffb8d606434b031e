"""Folders for from_pretrained, with a config.json that is new or the source's own."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import streamvit
from bench.samples import Stack, timm_vit_shapes
from tests.consumers.test_models import IMAGE_TOKEN, new_llava
from tests.support.checkpoints import (
    clip,
    filled,
    mae_pretraining,
    read,
    refusal,
    save,
    save_shards,
    timm_vit,
)
from tests.support.doubts import accepting
from tests.support.models import assert_close, images, pretrained, randomised, saved

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
IMAGE = {**SIZES, "image_size": 16, "patch_size": 4}
VIT = {**IMAGE, "intermediate_size": 40}
DECODER = {
    f"decoder_{field}": value for field, value in (SIZES | {"intermediate_size": 20}).items()
}
TEXT = {**SIZES, "intermediate_size": 20, "vocab_size": 30, "bos_token_id": 0, "eos_token_id": 2}
CLASSES = {
    "ViTModel": VIT | {"qkv_bias": False, "image_size": [16, 16]},
    "ViTForImageClassification": VIT | {"num_labels": 5},
    "ViTMAEForPreTraining": VIT | DECODER,
    "Dinov2Model": IMAGE | {"use_swiglu_ffn": True},
    "Dinov2ForImageClassification": IMAGE | {"num_labels": 5, "mlp_ratio": 3},
    "Dinov2WithRegistersModel": IMAGE | {"num_register_tokens": 2},
    "Dinov2WithRegistersForImageClassification": IMAGE | {"use_swiglu_ffn": True, "num_labels": 3},
    "CLIPVisionModel": VIT,
    "CLIPVisionModelWithProjection": VIT | {"projection_dim": 7},
    "CLIPModel": {"vision_config": VIT, "text_config": TEXT, "projection_dim": 7},
}


def new(name, seed=0):
    model_class = getattr(transformers, name)
    return randomised(model_class(model_class.config_class(**CLASSES[name])), seed)


def forward(model, size=16, **inputs):
    torch.manual_seed(0)  # MAE masks at random.
    if isinstance(model, transformers.CLIPModel):
        result = model(torch.tensor([[1, 5, 29, 0], [1, 29, 0, 0]]), images(size), **inputs)
        return torch.cat([result.image_embeds, result.text_embeds])
    result = model(images(size), **inputs)
    return result.get("logits", result[0])


def config(folder="out"):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("names", ["in memory", "on disk"])
@pytest.mark.parametrize("name", CLASSES)
def test_a_new_config_from_the_tensors(name, names):
    model = new(name)
    model.save_pretrained("saved")
    Path("saved/config.json").unlink()
    heads = {"ViTMAEForPreTraining": "3,decoder=3", "CLIPModel": "3,text=3"}.get(name, 3)
    source = saved(model) if names == "in memory" else "saved"
    report = streamvit.convert(source, "out/", target="hf", heads=heads)
    assert (config()["architectures"], report.dropped, report.generated) == ([name], {}, {})
    assert_close(forward(pretrained(type(model), "out")), forward(model))


@pytest.mark.parametrize("name", CLASSES)
def test_load_into_knows_the_names_in_memory(name):
    new(name).save_pretrained("saved")
    model = new(name, seed=1)
    streamvit.load_into(model, "saved", target="hf")
    assert torch.equal(forward(model), forward(new(name)))


@pytest.mark.parametrize("target", [None, "hf"])
@pytest.mark.parametrize(
    "name", ["ViTModel", "Dinov2Model", "Dinov2WithRegistersModel", "CLIPModel"]
)
def test_resizing_is_transformers_own(name, target):
    model = new(name)
    model.save_pretrained("saved")
    streamvit.convert("saved", "out/", target=target, image_size=28)
    inputs = {} if "Dinov2" in name else {"interpolate_pos_encoding": True}
    assert_close(forward(pretrained(type(model), "out"), 28), forward(model, 28, **inputs))


@pytest.mark.parametrize("target", [None, "hf"])
def test_the_config_and_its_companions_come_along(target):
    model = new("ViTForImageClassification")
    model.config.id2label = dict(enumerate("abcdé"))
    model.save_pretrained("saved")
    companions = {
        "preprocessor_config.json": b"{}",
        "tokenizer.model": b"\0\xff",
        "merges.txt": b"",
    }
    for name, content in (companions | {"modeling.py": b"", "notes.txt": b""}).items():
        Path("saved", name).write_bytes(content)

    streamvit.convert("saved", "out/", target=target, dtype="bf16")
    assert config() == config("saved") | {"dtype": "bfloat16"}
    others = [path for path in Path("out").iterdir() if "safetensors" not in path.name]
    assert {
        path.name: path.read_bytes() for path in others if path.name != "config.json"
    } == companions
    assert pretrained(type(model), "out").dtype == torch.bfloat16
    assert "--overwrite" in refusal("saved", "out/", target=target)
    report = streamvit.convert("saved", "out/", target=target, image_size=8, overwrite=True)
    assert report.side_files["preprocessor_config.json"] == "rewritten"


def test_a_llava_with_its_own_config_or_a_new_one():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = transformers.LlamaConfig(
        vocab_size=40, intermediate_size=48, num_key_value_heads=2, **sizes
    )
    model = new_llava(text)
    model.save_pretrained("saved", save_original_format=False)
    inputs = {
        "input_ids": torch.tensor([[1, *[IMAGE_TOKEN] * 4, 17]]),
        "pixel_values": images(8)[:1],
    }
    expected = model(**inputs).logits

    streamvit.convert("saved", "out/", target="hf")
    before = config("saved")
    assert config() == before | {"text_config": before["text_config"] | {"rope_theta": 10000}}
    assert_close(pretrained(type(model), "out")(**inputs).logits, expected)

    streamvit.convert("saved", "llava.ckpt", target="mindspore")
    _, report = accepting(
        "unstated-settings", "llava.ckpt", "new/", target="hf", heads="2,language=4"
    )
    assert all(field in " ".join(report.notes) for field in ("rope_theta", "image_token_index"))
    again = pretrained(type(model), "new", image_token_index=IMAGE_TOKEN)
    assert_close(again(**inputs).logits, expected)

    streamvit.convert("saved", "llama/", target="hf", only=["*language_model*", "lm_head*"])
    words = {"input_ids": torch.tensor([[1, 17, 25]])}
    llama = pretrained(transformers.AutoModelForCausalLM, "llama")
    assert_close(llama(**words).logits, model(**words).logits)


def test_a_grid_that_is_not_square_and_an_odd_mlp():
    scales = {f"blocks.{block}.ls{number}.gamma": (12,) for block in (0, 1) for number in (1, 2)}
    odd = filled(timm_vit_shapes(Stack(2, 12, 20, 3)) | scales)
    assert "an MLP of 20 in a width of 12" in refusal(save(odd), target="hf")

    source = save(timm_vit(pos_embed=(1, 13, 12)))
    assert "--grid" in refusal(source, "out/", target="hf", heads=3)
    streamvit.convert(source, "out/", target="hf", heads=3, grid="3x4")
    model = pretrained(transformers.AutoModelForImageClassification, "out")
    assert model(images(12, 16)).logits.shape == (2, 5)
    report = streamvit.convert("out", "again.npz", image_size=8)
    assert "from 3x4 patches" in report.changed["vit.embeddings.position_embeddings"]


@pytest.mark.parametrize(
    ("weights", "remedy"),
    [(timm_vit(), "--heads N."), (clip(), "--heads N,text=N"), (mae_pretraining(), "decoder=N")],
    ids=["vit", "clip", "mae"],
)
def test_heads_are_never_guessed(weights, remedy):
    assert remedy in refusal(save(weights), "out/", target="hf")


def test_one_file_has_no_config_so_the_summary_says_what_to_set():
    notes = " ".join(streamvit.convert(save(timm_vit()), "out.bin", target="hf").notes)
    assert "layer_norm_eps=1e-06" in notes
    notes = " ".join(streamvit.convert(save(clip()), "clip.bin", target="hf").notes)
    assert "does not state its activation, and hf takes quick_gelu" in notes


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"num_attention_heads": 5}, "5 heads"),
        ({"num_attention_heads": "three"}, "whole number"),
        ({"hidden_size": 99}, "99 according to config.json"),
        (json.loads('{"a": ' * 200 + "1" + "}" * 200), "nesting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_does_not_fit(fields, cause):
    weights = read(timm_vit(), target="hf")
    assert cause in refusal(save_shards(weights, config=fields), target="timm")


def test_whole_numbers_with_a_point():
    weights = read(timm_vit(), target="hf")
    source = save_shards(weights, config={"hidden_size": 12.0, "num_attention_heads": 3.0})
    assert "num_heads=3," in " ".join(streamvit.convert(source, "out.pth", target="mmseg").notes)

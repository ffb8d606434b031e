"""Files as their publishers release them. DINOv2 and DeiT are in tests/vision/test_folders.py."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import streamvit
from bench.samples import Stack, jax_vit_shapes
from tests.support import expected
from tests.support.checkpoints import (
    assert_same,
    clip,
    filled,
    in_layout,
    llava,
    read,
    refusal,
    save,
    timm_vit,
    under,
)
from tests.support.formats import LOADERS, ONE_OF_EACH, saved
from tests.support.frameworks import load_in_mindspore, load_in_torch
from tests.support.models import assert_close
from tests.support.transformers import (
    WORDS,
    config_in,
    folder_of,
    loaded_as_it_says,
    new_language_model,
    new_llava,
    result_of,
)

pytestmark = pytest.mark.slow


ROTARY = "language_model.model.layers.0.self_attn.rotary_emb."
LLAVA_BUFFERS = {
    "vision_tower.vision_model.embeddings.position_ids": np.arange(5)[None],
    **filled({f"{ROTARY}{name}": (8,) for name in ("inv_freq", "cos_cached", "sin_cached")}),
}
OPENAI_BUFFERS = {
    "input_resolution": np.array(16),
    "context_length": np.array(9),
    "vocab_size": np.array(30),
}


@pytest.mark.parametrize(
    ("weights", "buffers", "target"),
    [
        (llava(), LLAVA_BUFFERS, "hf"),
        (in_layout(llava(), "original"), in_layout(LLAVA_BUFFERS, "original"), "mindspore"),
        (clip(), filled({"attn_mask": (9, 9)}), "hf"),
        (clip(), OPENAI_BUFFERS, "open-clip"),
        (read(clip(), target="hf"), {"text_model.embeddings.position_ids": np.arange(9)}, "hf"),
    ],
    ids=["llava", "original llava", "open_clip", "openai", "transformers' clip"],
)
def test_old_buffers_are_dropped_and_reported(weights, buffers, target):
    report = streamvit.convert(saved("torch", weights | buffers), "out.npz", target=target)
    assert sorted(report.dropped) == sorted(buffers)
    assert_same(dict(np.load("out.npz")), read(weights, target=target))


@pytest.mark.parametrize("saver", ONE_OF_EACH)
def test_vit_huges_geometry_under_another_models_name(saver):
    weights = filled(jax_vit_shapes(Stack(32, 16, 8, 16), image=28, patch=14, classes=5))
    report = streamvit.convert(saved(saver, weights, "ViT-B_16"), "out.pth", target="mmseg")
    assert_same(load_in_torch("out.pth"), expected.mmseg_vit(weights))
    for setting in ["num_layers=32,", "patch_size=14 ", "num_heads=16,"]:
        assert setting in " ".join(report.notes)


@pytest.mark.parametrize(
    ("format", "frames"), [("npz", None), *((format, 4) for format in LOADERS)]
)
def test_a_timesformer_fed_back_in_does_not_change(format, frames):
    written = read(clip(), target="timesformer", frames=4)
    written |= filled({"visual.temporal_embed": (1, 4, 12), "visual.prompt_embed": (1, 4, 12)})
    written |= filled({f"visual.blocks.{block}.alpha_timeattn": () for block in (0, 1)})
    first, second = (f"{name}{LOADERS[format][0]}" for name in ("first", "second"))
    options = {"format": format, "target": "timesformer", "frames": frames}
    streamvit.convert(save(written), first, **options)
    report = streamvit.convert(first, second, **options)
    assert_same(LOADERS[format][1](second), written)
    assert report.unchanged == len(written)
    assert "no place for 'visual." in refusal(second, target="open-clip")


def test_mmpretrains_linear_head():
    weights = read(timm_vit(), target="mmpretrain")
    linear = {name.replace("layers.head", "fc"): each for name, each in weights.items()}
    assert_same(read(linear, target="timm"), timm_vit())


def test_a_projector_without_biases():
    model = new_llava(multimodal_projector_bias=False)
    streamvit.convert(folder_of(model), "out/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says()), result_of(model))
    report = streamvit.convert("in", "out.ckpt", target="mindspore")
    assert [load_in_mindspore("out.ckpt")[name].any() for name in report.generated] == [False] * 2


def metas_logits(weights, params):
    """A Llama whose rotary embedding turns neighbouring rows, as complex numbers."""

    def normed(values, name):
        return functional.rms_norm(values, values.shape[-1:], weights[name], params["norm_eps"])

    def heads(values, name, rotate=True):
        split = (values @ weights[name].T).unflatten(-1, (-1, size))
        if rotate:
            turned = torch.view_as_complex(split.unflatten(-1, (-1, 2))) * turns[:, None]
            split = torch.view_as_real(turned).flatten(-2)
        return split.transpose(0, 1)

    size, stream = params["dim"] // params["n_heads"], weights["tok_embeddings.weight"][WORDS[0]]
    rates = params["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    turns = torch.exp(1j * torch.outer(torch.arange(len(stream)), rates))
    for block in (f"layers.{number}." for number in range(params["n_layers"])):
        values = normed(stream, f"{block}attention_norm.weight")
        q, k, v = (heads(values, f"{block}attention.w{each}.weight", each != "v") for each in "qkv")
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        stream = (
            stream + mixed.transpose(0, 1).flatten(1) @ weights[f"{block}attention.wo.weight"].T
        )
        values = normed(stream, f"{block}ffn_norm.weight")
        gate, down, up = (weights[f"{block}feed_forward.w{each}.weight"].T for each in "123")
        stream = stream + (functional.silu(values @ gate) * (values @ up)) @ down
    return normed(stream, "norm.weight") @ weights["output.weight"].T


@pytest.mark.parametrize("source", ["in", "in/consolidated.00.pth"])
def test_metas_consolidated_file(source):
    names = read(new_language_model().state_dict(), target="mindspore")
    spelled = {"model.": "", "embedding_weight": "weight", "norm_out": "norm", "lm_head": "output"}
    weights = {}
    for name, values in names.items():
        for old, new in spelled.items():
            name = name.replace(old, new)
        weights[name] = torch.from_numpy(values)
    params = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": -1}
    params |= {"multiple_of": 16, "norm_eps": 0.01, "rope_theta": 50.0}
    Path("in").mkdir()
    torch.save(weights | {"rope.freqs": torch.ones(4)}, "in/consolidated.00.pth")
    Path("in/params.json").write_text(json.dumps(params))
    streamvit.convert(source, "out/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says())[0], metas_logits(weights, params), 1e-4)

    Path("in/params.json").write_text(json.dumps(params | {"use_scaled_rope": True}))
    assert 'Add "rope_scale_factor"' in refusal(source, "scaled/", target="hf")
    stated = {"use_scaled_rope": True, "rope_scale_factor": 32}
    Path("in/params.json").write_text(json.dumps(params | stated))
    streamvit.convert(source, "stated/", target="hf", strict=True)
    assert config_in("stated")["rope_scaling"]["factor"] == 32
    os.remove("in/params.json")
    assert "--heads" in refusal(source, target="hf")


@pytest.mark.parametrize("frames", [3, 16])
def test_timesformer_as_its_authors_release_it(frames):
    temporal = {"time_embed": (1, 8, 12), "blocks.0.temporal_fc.weight": (12, 12)}
    state = {
        name: torch.from_numpy(each) for name, each in under("model.", timm_vit(**temporal)).items()
    }
    torch.save({"model_state": state, "epoch": 14}, "in.pyth")
    expected = functional.interpolate(state["model.time_embed"].mT, frames, mode="nearest").mT
    np.testing.assert_array_equal(read("in.pyth", frames=frames)["model.time_embed"], expected)
    for target in ("timesformer", "timm"):
        assert "a TimeSformer as its authors release it" in refusal("in.pyth", target=target)


def test_a_channel_of_zeros_may_be_padding_or_not():
    weights = timm_vit(patch_embed__proj__weight=(12, 4, 4, 4))
    weights["patch_embed.proj.weight"][:, 3] = 0
    streamvit.convert(save(weights), "in.pkl", target="aitemplate")
    report = streamvit.convert("in.pkl", "out.npz", target="timm")
    assert any("taken for padding" in each for each in report.warnings)
    Path("channels.json").write_text('{"num_channels": 4}')
    kernel = read("in.pkl", target="timm", config="channels.json")["patch_embed.proj.weight"]
    assert kernel.shape == (12, 4, 4, 4)

"""Files as their publishers release them. DINOv2 and DeiT are in tests/vision/test_folders.py."""

import json
import os
import shutil
from pathlib import Path

import mindspore
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as distributed
from torch.nn import functional

import streamvit
from tests.support.checkpoints import (
    assert_same,
    jax_vit,
    llava,
    read,
    refusal,
    save,
    save_shards,
    timm_vit,
    under,
)
from tests.support.formats import saved as saved_by
from tests.support.frameworks import load_in_mindspore
from tests.support.models import assert_close, images, saved
from tests.support.transformers import (
    WORDS,
    config_in,
    folder_of,
    language_config,
    loaded_as_it_says,
    new_language_model,
    new_llava,
    result_of,
)


def test_mmpretrains_linear_head():
    weights = read(timm_vit(), target="mmpretrain")
    linear = {name.replace("layers.head", "fc"): each for name, each in weights.items()}
    assert_same(read(linear, target="timm"), timm_vit())


def test_a_flat_training_file_of_mindspore():
    weights = read(llava(), target="mindspore")
    state = under("moment1.", weights) | under("moment2.", weights)
    state |= {name: np.ones(1, "f4") for name in ("global_step", "learning_rate", "beta1_power")}
    listed = [
        {"name": name, "data": mindspore.Tensor(each)} for name, each in (weights | state).items()
    ]
    mindspore.save_checkpoint(listed, "in.ckpt", append_dict={"epoch_num": 3})
    report = streamvit.convert("in.ckpt", "out.npz", target="hf")
    assert_same(dict(np.load("out.npz")), llava())
    assert report.dropped == dict.fromkeys([*state, "epoch_num"], "training state")
    assert read("in.ckpt").keys() > state.keys()


def test_big_visions_training_file():
    weights = read(jax_vit(), target="big-vision")
    state = under("opt/1/0/mu/", weights) | under("opt/1/0/nu/", weights)
    np.savez("in.npz", **under("params/", weights), **state, **{"chrono/accum_train_time": 1.0})
    assert_same(read("in.npz", target="timm"), read(weights, target="timm"))


def test_the_counter_of_a_moving_average():
    model = new_language_model()
    average = torch.optim.swa_utils.AveragedModel(model)
    torch.save(
        {"model": new_language_model(vocab_size=9).state_dict(), "model_ema": average.state_dict()},
        "in.pt",
    )
    report = streamvit.convert(
        "in.pt", "out/", key="model_ema", target="hf", config=folder_of(model)
    )
    assert report.dropped["n_averaged"] == "training state"
    assert_close(result_of(loaded_as_it_says()), result_of(model))


def test_two_libraries_weights_in_one_folder():
    save(timm_vit(), "in/open_clip_model.safetensors")
    save(llava(), "in/model.safetensors")
    report = streamvit.convert("in", "out.npz")
    assert_same(dict(np.load("out.npz")), llava())
    assert "and not 'open_clip_model.safetensors'" in report.notes[0]


@pytest.mark.parametrize("stale", [0, 2])
def test_the_index_settles_a_name_that_is_in_two_shards(stale):
    folder = save_shards(llava())
    placed = config_in(folder, "model.safetensors.index.json")["weight_map"]
    name = next(name for name, shard in placed.items() if "00002-of" in shard)
    shard = sorted(folder.glob("*.safetensors"))[stale]
    save(read(shard) | {name: -llava()[name], "stray": np.ones(1)}, shard)
    report = streamvit.convert(folder, "out.npz")
    assert_same(dict(np.load("out.npz")), llava() | {"stray": np.ones(1)})
    assert list(report.dropped) == [f"{name} in {shard.name}"]
    assert "does not list 'stray'" in report.notes[0]


@pytest.mark.parametrize("options", [{"only": "vision_tower.*"}, {"part": "vision"}])
def test_the_tower_of_a_llava_with_a_head_width_of_its_own(options):
    model = new_llava(language_config(head_dim=6))
    streamvit.convert(folder_of(model), "out/", target="hf", strict=True, **options)
    assert_close(result_of(loaded_as_it_says()), model.model.vision_tower(images(8))[0])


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


def test_the_items_of_an_orbax_folder_without_its_own_metadata_are_named():
    Path("whole").mkdir()
    for item in ("params", "opt_state"):
        shutil.move(saved_by("orbax", {"x": np.ones(2, "f4")}), f"whole/{item}")
    assert "'whole/opt_state', 'whole/params'" in refusal("whole")
    assert list(read("whole/params")) == ["x"]


@pytest.mark.parametrize("source", ["checkpoint-5", "checkpoint-5/pytorch_model_fsdp_0"])
def test_a_trainers_step_around_its_distributed_weights(source):
    model = new_language_model(rope_theta=30.0)
    for name, state in [
        ("pytorch_model_fsdp_0", {"model": model.state_dict()}),
        ("optimizer_0", {"x": torch.ones(1)}),
    ]:
        distributed.save(state, checkpoint_id=f"checkpoint-5/{name}", no_dist=True)
    model.config.save_pretrained("checkpoint-5")
    saved(model, "checkpoint-5/scheduler.pt")
    streamvit.convert(source, "out/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says()), result_of(model))

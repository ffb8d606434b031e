"""Files that people really bring, and that are read as they are."""

import argparse
import json
import os
import pickle
import shutil
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import omegaconf
import pytest
import safetensors.torch
import torch
from flax.traverse_util import unflatten_dict
from torch import nn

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
    save_shards,
    timm_vit,
    under,
    without,
)
from tests.support.formats import (
    CANNOT_SAVE_EMPTY,
    FILE_SAVERS,
    LOADERS,
    ONE_OF_EACH,
    SAVERS,
    saved,
    saved_as_model,
)
from tests.support.frameworks import TORCH_FORMS, arrays, from_torch, load_in_torch, torch_saved

WEIGHTS = filled(dict.fromkeys("abcde", (2,)))
OTHERS = {name: -value for name, value in WEIGHTS.items()}
INDEX = Path("in/model.safetensors.index.json")
HEAD, EMBEDDING = "language_model.lm_head.weight", "language_model.model.embed_tokens.weight"
NESTING = ["torch", "torch legacy", "distributed", "flax", "pickle 5", "orbax"]


def saved_nested(saver, tree):
    """`tree` has "/" between the levels of its names."""
    return saved(saver, tree if saver in ("flax", "orbax") else unflatten_dict(tree, sep="/"))


# The format comes from the content


@pytest.mark.parametrize("saver", FILE_SAVERS)
def test_a_file_under_any_suffix(saver):
    path = saved(saver, WEIGHTS)
    for suffix, _ in LOADERS.values():
        Path(suffix[1:] or "bare").mkdir()
        named = Path(shutil.copy(path, f"{suffix[1:] or 'bare'}/model{suffix}"))
        assert_same(read(named), WEIGHTS)
        assert_same(read(named.parent if suffix else named), WEIGHTS)


def test_a_lightning_file_named_as_mindspores_are():
    state = {name: torch.from_numpy(value) for name, value in under("model.", timm_vit()).items()}
    best = {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_score": torch.tensor(0.5)}}
    moments = [{"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 1}]}]
    checkpoint = {"epoch": 3, "state_dict": state, "callbacks": best, "optimizer_states": moments}
    torch.save(checkpoint, "epoch=3-step=90.ckpt")
    report = streamvit.convert("epoch=3-step=90.ckpt", "out.pth", target="timm")
    assert report.source_format == "torch"
    assert_same(load_in_torch("out.pth"), timm_vit())


# Tied weights


@pytest.mark.parametrize(
    "saver", ["torch", "torch legacy", "torchscript", "distributed", "pickle 5"]
)
def test_one_tensor_under_two_names(saver):
    weights = llava()
    weights[HEAD] = weights[EMBEDDING]
    streamvit.convert(saved(saver, weights), "out.npz", target="mindspore")
    assert_same(dict(np.load("out.npz")), expected.mindformers_llava(weights))


@pytest.mark.parametrize("saver", ONE_OF_EACH)
def test_no_head_and_a_config_that_ties_it(saver):
    weights = without(llava(), "lm_head")
    source = saved_as_model(saver, weights, {"tie_word_embeddings": True})
    report = streamvit.convert(source, "out.npz", target="mindspore")
    assert_same(dict(np.load("out.npz")), expected.mindformers_llava(weights))
    assert list(report.generated) == [HEAD]
    assert "it is tied" in report.generated[HEAD]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (None, "taken to be tied"),
        ({"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}}, "is tied"),
    ],
)
def test_no_head_and_a_config_that_is_less_plain(config, reason):
    weights = without(llava(), "lm_head")
    options = {"target": "mindspore", "accept": None if config else "missing-head"}
    report = streamvit.convert(save_shards(weights, config=config), "out.npz", **options)
    assert_same(dict(np.load("out.npz")), expected.mindformers_llava(weights))
    assert reason in report.generated[HEAD]


def test_a_tie_of_which_safetensors_kept_the_head():
    model = nn.Module()
    model._buffers.update({name: torch.from_numpy(value) for name, value in llava().items()})
    model._buffers[EMBEDDING] = model._buffers[HEAD]
    safetensors.torch.save_model(model, "model.safetensors")
    assert EMBEDDING not in streamvit.open("model.safetensors")
    Path("config.json").write_text('{"tie_word_embeddings": true}')
    assert_same(read("model.safetensors", target="hf"), llava() | {EMBEDDING: llava()[HEAD]})


# Views


@pytest.mark.parametrize("form", [*TORCH_FORMS, "torchscript", "distributed"])
def test_torchs_views_give_their_logical_values(form):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    state = {
        "whole": base,
        "first half": base[0],
        "second half": base[1],
        "transposed": base[0, 0].T,
        "stepped": base[:, ::2, 1:, 1::3],
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "expanded": base[0, 0, 0].expand(3, 5),
        "overlapping": base.flatten().unfold(0, 4, 1),
    }
    source = torch_saved(form, state) if form in TORCH_FORMS else saved(form, state)
    streamvit.convert(source, "out.npz")
    assert_same(dict(np.load("out.npz")), arrays(state))


@pytest.mark.parametrize(
    "saver", [name for name in SAVERS if name.startswith(("npz", "pickle", "flax", "orbax"))]
)
def test_numpys_views_give_their_logical_values(saver):
    values = np.arange(24_000.0).reshape(20, 30, 40)
    weights = {
        "fortran": np.asfortranarray(values),
        "permuted": values.transpose(1, 2, 0),
        "stepped": values[::2, 1:, ::3],
        "reversed": values[::-1],
        "first half": values[:10],
        "second half": values[10:],
    }
    if saver.startswith(("npz", "pickle")):  # The others record no byte order.
        weights["big"] = values.astype(">f4").T
        weights["big complex"] = (values[0] * (1 + 2j)).astype(">c8")
        weights["scalar"] = np.float32(3)
    streamvit.convert(saved(saver, weights), "out.safetensors")
    native = {k: np.asarray(v, v.dtype.newbyteorder("=")) for k, v in weights.items()}
    assert_same(LOADERS["safetensors"][1]("out.safetensors"), native)


# Training checkpoints


@pytest.mark.parametrize("form", [*TORCH_FORMS, "pickle"])
def test_a_training_checkpoint_runs_no_code(form):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    checkpoint = {
        "optimizer": optimizer.state_dict(),
        "model": network.state_dict(),
        "args": argparse.Namespace(lr=1, path=Path("a"), seen={1, (2, 3)}, huge=1 << 4000),
        "config": omegaconf.OmegaConf.create({"a": {"b": [1, 2, {"c": None}]}}),
        "history": defaultdict(list, {(0, 1): [np.float64(0.5), b"raw" * 5000, "long" * 5000]}),
        "sparse": torch.eye(2).to_sparse(),
        "trap": Trap(),
    }
    if form == "pickle":
        checkpoint["model"] = arrays(checkpoint["model"])
        Path("in.pt").write_bytes(pickle.dumps(checkpoint))
    else:
        torch_saved(form, checkpoint)
    report = streamvit.convert("in.pt", "out.npz")
    assert_same(dict(np.load("out.npz")), arrays(network.state_dict()))
    assert not Path("ran").exists()
    assert report.dropped["optimizer.state.0.exp_avg"] == "outside 'model'"
    assert report.tensors_read == report.tensors_written + len(report.dropped)
    assert "under 'model', and not 'optimizer', 'args'" in report.notes[0]


@pytest.mark.parametrize("saver", NESTING)
def test_the_weights_beside_an_optimizer(saver):
    source = saved_nested(saver, under("optimizer/mu/", OTHERS) | under("model/", WEIGHTS))
    report = streamvit.convert(source, "out.npz")
    assert_same(dict(np.load("out.npz")), WEIGHTS)
    assert len(report.dropped) == len(OTHERS)


@pytest.mark.parametrize("saver", NESTING)
def test_the_weights_beside_their_moving_average(saver):
    source = saved_nested(saver, under("state_dict_ema/", OTHERS) | under("state_dict/", WEIGHTS))
    report = streamvit.convert(source, "out.npz")
    assert_same(dict(np.load("out.npz")), WEIGHTS)
    assert "under 'state_dict', and not 'state_dict_ema'. Use --key" in report.notes[0]
    assert_same(read(source, key="state_dict_ema"), OTHERS)


# torch's ways to rebuild a tensor


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_every_way_to_rebuild_a_dense_tensor_is_read_lazily(form):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    noted = nn.Parameter(base[0].clone())
    noted.note = "state"
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    state = {
        "parameter": nn.Parameter(base * 2),
        "parameter with state": noted,
        "buffer": nn.Buffer(base * 3),
        "subclass": base.as_subclass(Tagged),
        "without a storage class": base.to(torch.uint16),
        "conjugate": numbers.conj(),
        "negative": numbers.clone().conj().imag,
        "negative integers": torch._neg_view(torch.arange(3)),
    }
    source = torch_saved(form, state)
    assert_same(read(source), arrays(state))

    handles = streamvit.open(source)
    source.unlink()
    for handle in handles.values():
        with pytest.raises(streamvit.Error, match="No such file"):
            handle.numpy()


@pytest.mark.parametrize("form", TORCH_FORMS)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.ones(2).untyped_storage(), "bare storage"),
        (lambda: np.array([{}]), "'|O"),
        (lambda: np.ma.array([1.0]), "plain NumPy array"),
    ],
)
def test_a_tensor_that_cannot_be_decoded_is_never_omitted(form, make, cause):
    message = refusal(torch_saved(form, {"fine": torch.ones(1), "odd": make()}))
    assert "'odd'" in message
    assert cause in message


# Wrapped names


@pytest.mark.parametrize(
    ("saver", "prefix"),
    [
        *(("torch", each) for each in ["module.", "_orig_mod.", "model.backbone."]),
        *((saver, "module._orig_mod.") for saver in ONE_OF_EACH),
    ],
)
def test_wrappers_are_taken_off_and_reported(saver, prefix):
    weights = {
        name.replace(".attn.", "._fsdp_wrapped_module.attn."): value
        for name, value in under(prefix, timm_vit()).items()
    }
    source = saved(saver, weights)
    report = streamvit.convert(source, "out.npz", target="timm")
    assert_same(dict(np.load("out.npz")), timm_vit())
    assert "'_fsdp_wrapped_module.' off" in report.notes[0]
    assert prefix.split(".")[0] in report.notes[0]
    assert_same(read(source), weights)


def test_a_wrapper_hides_no_collision():
    weights = timm_vit() | under("_orig_mod.", filled({"cls_token": (1, 1, 12)}))
    assert "would both become" in refusal(save(weights), target="hf")
    weights = under("module.", timm_vit()) | filled({"cls_token": (1, 1, 12)})
    assert "The model is under 'module.'" in refusal(save(weights), target="hf")


# Buffers that no consumer wants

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


# Folders

CLUTTER = {
    "git clone": [
        ".gitattributes",
        ".git/lfs/objects/0a",
        "README.md",
        "model.onnx",
        "tf_model.h5",
    ],
    "a download": [".cache/huggingface/download/model.safetensors.lock", "onnx/model.onnx"],
    "Trainer": ["training_args.bin", "optimizer.pt", "rng_state_0.pth", "checkpoint-500/model.pt"],
    "accelerate": ["optimizer_1.bin", "sampler.bin", "random_states_0.pkl", "scaler.pt"],
    "a laptop": [".DS_Store", "._{}", "Thumbs.db", "desktop.ini", "__MACOSX/._{}", "{}.bak"],
}


@pytest.mark.parametrize("saver", [*FILE_SAVERS, "distributed", "orbax"])
def test_clutter_is_ignored(saver):
    folder = saved_as_model(saver, WEIGHTS)
    name = min(path.name for path in folder.iterdir())
    for clutter in (each.format(name) for names in CLUTTER.values() for each in names):
        (folder / clutter).parent.mkdir(parents=True, exist_ok=True)
        (folder / clutter).write_text("clutter")
    assert_same(read(folder), WEIGHTS)


@pytest.mark.parametrize("format", [name for name in LOADERS if name != "orbax"])
def test_the_index_decides_which_files_count(format):
    report = streamvit.convert(save(WEIGHTS), "in/", format=format, max_shard_size=20)
    save(OTHERS, "in/consolidated.safetensors")
    save(OTHERS, f"in/model-00001-of-00009{LOADERS[format][0]}")
    Path("in/stale.pkl.index.json" if format != "pickle" else "in/stale.json").write_text("{}")
    assert_same(read("in"), WEIGHTS)
    assert_same(read(report.files[-1]), WEIGHTS)


def test_the_index_of_a_format_that_was_not_downloaded():
    save_shards(OTHERS)
    for shard in Path("in").glob("*.safetensors"):
        shard.unlink()
    saved("torch", OTHERS, "in/notes.pt")
    assert "are missing" in refusal("in")
    Path("in/notes.pt").unlink()
    saved("torch", WEIGHTS, "in/pytorch_model.bin")
    assert_same(read("in"), WEIGHTS)


@pytest.mark.parametrize("mark", [" (1)", "(2)", " - Copy", " copy 2", ".fp16"])
def test_a_second_copy_counts_only_when_it_is_alone(mark):
    save(OTHERS, f"in/model{mark}.safetensors")
    assert_same(read("in"), OTHERS)
    save(WEIGHTS, "in/model.safetensors")
    assert_same(read("in"), WEIGHTS)


def test_the_hubs_cache():
    snapshot = Path("models--a--b/snapshots/0f3a")
    snapshot.mkdir(parents=True)
    Path("models--a--b/blobs").mkdir()
    source = save_shards(without(llava(), "embed_tokens"), config={"tie_word_embeddings": True})
    for number, path in enumerate(sorted(source.iterdir())):
        path.rename(f"models--a--b/blobs/{number}")
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert_same(read(snapshot, target="hf"), llava() | {EMBEDDING: llava()[HEAD]})
    assert f"a folder that has one: '{snapshot}'" in refusal("models--a--b")


def test_a_trainers_folder_of_steps_is_not_guessed_at():
    save(OTHERS, "run/checkpoint-500/model.safetensors")
    save(WEIGHTS, "run/checkpoint-900/model.safetensors")
    assert "'run/checkpoint-500', 'run/checkpoint-900'" in refusal("run")


# As Windows saves it, and as people type it

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


def save_on_windows(path, text, encoding):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    Path(path).write_text(mark + text, encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_index_and_a_config_saved_on_windows(encoding):
    config = {"tie_word_embeddings": True, "_name_or_path": "C:\\modèles"}
    folder = save_shards(without(llava(), "embed_tokens"), config=config)
    for path in (INDEX, folder / "config.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        save_on_windows(path, f"{text}\n", encoding)
    assert_same(read(folder, target="hf"), llava() | {EMBEDDING: llava()[HEAD]})
    streamvit.convert(folder, "out/")
    assert json.loads(Path("out/config.json").read_text("utf-8")) == config


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_recipe_saved_on_windows(encoding):
    save_on_windows("Mine É.TOML", 'extends = "TIMM"\n# é\n', encoding)
    assert_same(read(timm_vit(), target="mine é", recipe="Mine É.TOML"), timm_vit())


@pytest.mark.parametrize("format", LOADERS)
def test_any_letter_case_and_spaces_and_accents(format):
    suffix, _ = LOADERS[format]
    source = save(timm_vit(), "mes modèles/Poids d'été.SafeTensors").parent
    clean, typed = Path(f"clean{suffix}"), Path(f"à moi [1]/Sortie 1{suffix.upper()}")
    options = {"target": "mmseg", "dtype": "fp16", "unmapped": "drop", "resize": "bilinear"}
    options |= {"source_dialect": "timm"} | ({} if suffix else {"format": format})
    shouted = {option: value.upper() for option, value in options.items()}
    assert streamvit.convert(source, typed, image_size="8X8", **shouted).format == format
    streamvit.convert(source, clean, image_size="8x8", **options)
    assert_same(read(typed), read(clean))


# Unusual dtypes and shapes

UNUSUAL = {
    "huge": np.array([1e30, -1e-30], ml_dtypes.bfloat16),
    "steps": np.array([(1 << 62) + 1]),
    "mask": np.array([[True, False]]),
    "scalar": np.array(2.5, np.float32),
    "integer scalar": np.array(7),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_dtypes_and_bits_stay_unless_a_cast_is_asked_for(saver):
    empty = {} if saver in CANNOT_SAVE_EMPTY else {"empty": np.zeros((0, 3), np.float32)}
    source = saved(saver, UNUSUAL | empty)
    streamvit.convert(source, "out.pth")
    assert_same(load_in_torch("out.pth"), UNUSUAL | empty)
    widened = {"huge": UNUSUAL["huge"].astype(np.float32)}
    assert_same(read(source, dtype="fp32"), UNUSUAL | empty | widened)


@pytest.mark.parametrize(
    ("value", "output", "cause"),
    [
        (np.ones(2, ml_dtypes.float8_e5m2), "out.ckpt", "safetensors, torch"),
        (np.ones(2, ml_dtypes.float8_e5m2), "out.npz", "safetensors, torch"),
        (np.ones(2, np.complex64), "out.ckpt", "complex64"),
        (np.ones(2, np.complex128), "out.safetensors", "complex128"),
        (np.zeros(0), "out.ckpt", "as a scalar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_cannot_hold_a_tensor_says_so(value, output, cause):
    message = refusal(saved("torch", {"odd": value}), output)
    assert "'odd'" in message
    assert cause in message


# Geometry


@pytest.mark.slow
@pytest.mark.parametrize("saver", ONE_OF_EACH)
def test_vit_huges_geometry_under_another_models_name(saver):
    weights = filled(jax_vit_shapes(Stack(32, 16, 8, 16), image=28, patch=14, classes=5))
    report = streamvit.convert(saved(saver, weights, "ViT-B_16"), "out.pth", target="mmseg")
    assert_same(load_in_torch("out.pth"), expected.mmseg_vit(weights))
    for setting in ["num_layers=32,", "patch_size=14 ", "num_heads=16,"]:
        assert setting in " ".join(report.notes)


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

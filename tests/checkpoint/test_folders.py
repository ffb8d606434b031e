"""Finding the weights in the folders that people really bring."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as distributed

import streamvit
from tests.support import models
from tests.support.checkpoints import (
    assert_same,
    filled,
    llava,
    read,
    refusal,
    save,
    save_shards,
    timm_vit,
    without,
)
from tests.support.formats import FILE_SAVERS, LOADERS, saved, saved_as_model
from tests.support.models import assert_close
from tests.support.transformers import config_in, loaded_as_it_says, new_language_model, result_of

WEIGHTS = filled(dict.fromkeys("abcde", (2,)))
OTHERS = {name: -value for name, value in WEIGHTS.items()}
HEAD, EMBEDDING = "language_model.lm_head.weight", "language_model.model.embed_tokens.weight"


@pytest.mark.parametrize("saver", FILE_SAVERS)
def test_a_file_under_any_suffix(saver):
    path = saved(saver, WEIGHTS)
    for suffix, _ in LOADERS.values():
        Path(suffix[1:] or "bare").mkdir()
        named = Path(shutil.copy(path, f"{suffix[1:] or 'bare'}/model{suffix}"))
        assert_same(read(named), WEIGHTS)
        assert_same(read(named.parent if suffix else named), WEIGHTS)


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


def test_the_items_of_an_orbax_folder_without_its_own_metadata_are_named():
    Path("whole").mkdir()
    for item in ("params", "opt_state"):
        shutil.move(saved("orbax", {"x": np.ones(2, "f4")}), f"whole/{item}")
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
    models.saved(model, "checkpoint-5/scheduler.pt")
    streamvit.convert(source, "out/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says()), result_of(model))

import json
import shutil
from pathlib import Path

import pytest
import torch

import streamvit
from tests.support.checkpoints import assert_same, filled, read, refusal, save, save_shards
from tests.support.doubts import accepting
from tests.support.models import assert_close
from tests.support.transformers import (
    config_in,
    edit_config,
    folder_of,
    loaded_as_it_says,
    new_language_model,
    result_of,
)

WEIGHTS = filled(dict.fromkeys("abcde", (2,)))
INDEX = Path("in/model.safetensors.index.json")


def edit_index(**placed):
    index = json.loads(INDEX.read_text())
    INDEX.write_text(json.dumps({"weight_map": index["weight_map"] | placed}))


def test_clutter_and_links_beside_a_single_file():
    Path("modèle 1").mkdir()
    Path("modèle 1/Model.SafeTensors").symlink_to(save(WEIGHTS, "blobs/0a1b").absolute())
    for name in ["._Model.SafeTensors", "training_args.bin", "README.md"]:
        Path("modèle 1", name).write_text("clutter")
    assert_same(read("modèle 1"), WEIGHTS)


def test_numbered_shards_need_no_index_but_must_all_be_there():
    folder = save_shards(WEIGHTS)
    INDEX.unlink()
    assert_same(read(folder), WEIGHTS)
    (folder / "model-00003-of-00003.safetensors").unlink()
    assert "model-00003-of-00003" in refusal(folder)


@pytest.mark.parametrize("shard", ["../out.safetensors", "/etc/hostname", "..\\x", "a\0b", 7])
def test_a_shard_outside_the_folder(shard):
    folder = save_shards(WEIGHTS)
    edit_index(a=shard)
    assert "not a file inside its folder" in refusal(folder)


def test_an_index_and_shards_that_disagree():
    folder = save_shards(WEIGHTS)
    edit_index(lost="model-00001-of-00003.safetensors")
    assert "'lost'" in refusal(folder)
    save({"a": WEIGHTS["a"], "lost": WEIGHTS["a"]}, "in/more.safetensors")
    edit_index(lost="more.safetensors")
    edit_index(a="model-00002-of-00003.safetensors")  # Which has neither copy.
    assert "more than one tensor named 'a'" in refusal(folder)


def test_folders_with_two_checkpoints_or_none():
    save(WEIGHTS, "in/one.safetensors")
    save(WEIGHTS, "in/two.safetensors")
    assert "'one.safetensors', 'two.safetensors'" in refusal("in")
    Path("empty").mkdir()
    assert "no index" in refusal("empty")
    assert "No such file" in refusal("absent")
    assert "cannot be ''" in refusal("")
    assert "cannot be" in refusal("a\0b")


def test_a_name_that_claims_a_million_shards():
    save(WEIGHTS, "in/model-000001-of-999999.safetensors")
    message = refusal("in")
    assert "'model-000002-of-999999.safetensors'" in message
    assert len(message) < 10_000


def test_one_shard_alone_is_pointed_out():
    shard = save_shards(WEIGHTS) / "model-00002-of-00003.safetensors"
    assert "one shard of 3" in streamvit.convert(shard, "out.ckpt").notes[0]


def test_one_shard_with_a_whole_models_config_is_a_doubt():
    new_language_model().save_pretrained("in", max_shard_size="20KB")
    last = max(Path("in").glob("*.safetensors"))
    assert "name their folder" in accepting("partial-source", last, config="in")[0]
    streamvit.convert("in", "whole/", config="in", strict=True)


def shards_of_another_model():
    other = new_language_model()
    other.lm_head.weight.data *= 2
    other.save_pretrained("other", max_shard_size="20KB")
    shutil.copytree("other", "in", dirs_exist_ok=True)


def an_index_without_its_shards():
    shards_of_another_model()
    for shard in Path("in").glob("model-*"):
        shard.unlink()


def an_index_of_torch_files():
    torch.save({"other": torch.ones(1)}, "in/pytorch_model-00001-of-00001.bin")
    index = {"weight_map": {"other": "pytorch_model-00001-of-00001.bin"}}
    Path("in/pytorch_model.bin.index.json").write_text(json.dumps(index))


def a_file_that_the_config_names():
    Path("in/model.safetensors").rename("in/tuned.safetensors")
    shards_of_another_model()
    edit_config("in", lambda config: config | {"transformers_weights": "tuned.safetensors"})


def a_damaged_index():
    INDEX.write_text("{")


@pytest.mark.parametrize(
    ("add", "unread"),
    [
        (shards_of_another_model, INDEX.name),
        (an_index_without_its_shards, INDEX.name),
        (a_damaged_index, INDEX.name),
        (a_file_that_the_config_names, INDEX.name),
        (an_index_of_torch_files, None),
    ],
)
def test_of_several_checkpoints_it_is_the_one_that_transformers_loads(add, unread):
    folder_of(new_language_model())
    add()
    report = streamvit.convert("in", "out/", strict=True)
    assert_close(result_of(loaded_as_it_says("out")), result_of(loaded_as_it_says("in")))
    assert "transformers_weights" not in config_in()
    assert unread is None or f"as transformers does, and not {unread!r}" in report.notes[0]


def test_an_index_that_lists_the_usual_file_among_its_shards():
    save({"a": WEIGHTS["a"]}, "in/model.safetensors")
    save({"b": WEIGHTS["b"]}, "in/more.safetensors")
    placed = {"a": "model.safetensors", "b": "more.safetensors"}
    INDEX.write_text(json.dumps({"weight_map": placed}))
    assert read("in").keys() == {"a", "b"}
    assert not streamvit.convert("in", "out.npz").notes


def test_a_config_cannot_name_weights_outside_its_folder():
    save(WEIGHTS, "elsewhere.safetensors")
    save_shards(WEIGHTS, config={"transformers_weights": "../elsewhere.safetensors"})
    save(WEIGHTS, "in/model.safetensors")
    assert "not a file inside its folder" in refusal("in")

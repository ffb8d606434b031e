import json
from pathlib import Path

import pytest

import streamvit
from tests.support.checkpoints import assert_same, filled, read, refusal, save, save_shards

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

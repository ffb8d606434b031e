"""What users have stored with a release still opens.

The folders hold what the releases with the ledger's versions 1 and 2 read or wrote, so never edit a
file there: migrate it. The weights among them are made of whole numbers, by `sources.py`.
"""

import filecmp
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamvit
from bench import samples
from tests.released.sources import (
    write_experts,
    write_language_model,
    write_model_folder,
    write_sources,
)
from tests.support.batches import batch, files_in, statuses
from tests.support.checkpoints import filled, interrupt, save

FIRST, SECOND = (Path(__file__).with_name(f"version-{number}") for number in (1, 2))


@pytest.fixture
def outputs():
    write_sources()
    for path in FIRST.glob("*.toml"):
        shutil.copy(path, ".")
    return list(statuses(batch()))


def restore(ledger):
    """Copy a ledger here, and give the files in out/ the times that it has for them."""
    shutil.copy(ledger, ".")
    for line in ledger.read_text().splitlines():
        for name, stamp in json.loads(line).get("files", {}).items():
            os.utime(Path("out", name), ns=(0, int(stamp.split()[1])))


def test_a_batch_file_and_its_recipes_give_the_same_bytes(outputs):
    sums = (
        f"{hashlib.sha256(content).hexdigest()}  out/{name}\n"
        for name, content in sorted(files_in("out").items())
    )
    assert "".join(sums) == (FIRST / "outputs.sha256").read_text()


def test_the_finished_jobs_of_a_ledger_are_not_redone(outputs):
    restore(FIRST / "jobs.toml.ledger")
    assert statuses(batch()) == dict.fromkeys(outputs, "skipped")

    # A job that has changed is redone, and the ledger then has lines of both versions.
    Path("jobs.toml").write_text(Path("jobs.toml").read_text().replace("fp16", "bf16"))
    assert list(statuses(batch()).values()) == ["converted", *["skipped"] * 5]
    assert batch()["skipped"] == 6


@pytest.fixture
def first_folders():
    """The first release wrote shards where one file is written today, and fewer side files."""
    write_model_folder()
    shutil.copy(FIRST / "folders.toml", ".")
    assert not batch("folders.toml")["failed"]
    Path("out").rename("today")
    for line in (FIRST / "folders.toml.ledger").read_text().splitlines():
        for name, stamp in json.loads(line).get("files", {}).items():
            path = Path("out", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            [weights] = Path("today", name).parent.glob("*.safetensors")
            shards = dict.fromkeys(streamvit.open(weights), "model-00001-of-00001.safetensors")
            index = json.dumps({"weight_map": shards}).ljust(int(stamp.split()[0]))
            if name.endswith("index.json"):
                path.write_text(index)
            else:
                others = {
                    "config.json": FIRST / path.name,
                    "tokenizer.json": "model/tokenizer.json",
                }
                shutil.copy(others.get(path.name, weights), path)
    restore(FIRST / "folders.toml.ledger")


@pytest.mark.usefixtures("first_folders")
def test_finished_folders_are_not_redone_though_they_would_have_other_files_today():
    assert list(statuses(batch("folders.toml")).values()) == ["skipped"] * 3
    assert batch("folders.toml")["skipped"] == 3


@pytest.mark.usefixtures("first_folders")
def test_a_finished_folder_is_redone_if_its_tokenizer_has_changed_since():
    Path("model/tokenizer.json").write_text("{ }")
    assert list(statuses(batch("folders.toml")).values()) == ["converted", "skipped", "skipped"]


@pytest.fixture
def second_release():
    write_language_model()
    write_experts()
    shutil.copytree(SECOND, ".", dirs_exist_ok=True)
    restore(SECOND / "jobs.toml.ledger")


@pytest.mark.usefixtures("second_release")
def test_of_a_finished_batch_only_the_wrong_output_is_redone():
    found, stored = statuses(batch()), files_in(SECOND / "out")
    assert found.pop("out/lost-head.gguf") == "converted"
    assert set(found.values()) == {"skipped"}
    changed = [name for name, content in files_in("out").items() if stored[name] != content]
    assert changed == ["lost-head.gguf"]
    assert "output.weight" in streamvit.open("out/lost-head.gguf")


@pytest.mark.usefixtures("second_release")
def test_an_output_with_one_other_value_is_redone():
    content = bytearray(Path("out/f16.gguf").read_bytes())
    content[-100] ^= 1
    Path("out/f16.gguf").write_bytes(content)
    restore(SECOND / "jobs.toml.ledger")
    assert statuses(batch())["out/f16.gguf"] == "converted"


@pytest.mark.usefixtures("second_release")
def test_recipes_of_each_kind_give_the_same_bytes():
    shutil.rmtree("out")
    assert not batch()["failed"]
    for name in ("rewritten.pth", "moe.ckpt", "ours.npz"):
        assert filecmp.cmp(Path("out", name), SECOND / "out" / name, shallow=False)


@pytest.mark.usefixtures("second_release")
@pytest.mark.parametrize(
    ("name", "error"),
    [("f16.gguf", 0), ("hf", 0), ("split-00001-of-00003.gguf", 8), ("mlx", 4)],
)
def test_an_output_is_a_source_with_the_same_model(name, error):
    streamvit.convert(Path("out", name), "back/", target="hf", dequantize=bool(error))
    found, expected = streamvit.open("back"), streamvit.open("llama")
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert np.abs(found[key].numpy() - tensor.numpy()).max() <= error
    assert json.loads(Path("back/config.json").read_text())["rope_theta"] == 50
    assert "messages[0].content" in "".join(map(Path.read_text, Path("back").glob("*.j*")))


@pytest.mark.usefixtures("small_units")
@pytest.mark.parametrize("release", [FIRST, SECOND], ids=["first", "second"])
def test_a_half_written_output_is_begun_again(release):
    shapes = samples.jax_vit_shapes(samples.Stack(1, 64, 512, 2), image=8, patch=4, classes=5)
    np.savez("in.npz", **{name: np.full(shape, 0.5, "f4") for name, shape in shapes.items()})
    options = {"target": "timm", "dtype": "float16", "image_size": 16}
    shutil.copy(release / "journal", interrupt("in.npz", after=150_000, threads=1, **options))
    assert streamvit.convert("in.npz", "out.pth", **options).bytes_resumed == 0
    streamvit.convert("in.npz", "unbroken.pth", **options)
    assert filecmp.cmp("out.pth", "unbroken.pth", shallow=False)


def killed_among_links(work, names, current):
    """The older files are in `old`, and have left links to `current` in their places."""
    for name in names:
        (work.parent / name).rename(work / "old" / name)
        (work.parent / name).symlink_to(Path(work.name, "current", name))
    (work / "current").symlink_to(current)
    if current == "old":
        (work / "next").symlink_to("new")


def killed_among_renames(work, names):
    """All the older files have moved out, and one of the newer has moved in."""
    (work / "swap.json").write_text(json.dumps([names, names]))
    for name in names:
        (work.parent / name).rename(work / "old" / name)
    (work / "new" / names[0]).rename(work.parent / names[0])


@pytest.mark.parametrize(
    ("kill", "stays"),
    [
        (lambda work, names: killed_among_links(work, names[:2], "old"), "older"),
        (lambda work, names: killed_among_links(work, names, "new"), "newer"),
        (killed_among_renames, "older"),
    ],
)
def test_a_swap_that_was_killed_is_settled(kill, stays):
    for folder, size in [("older", 200), ("newer", 201)]:
        source = save(filled(dict.fromkeys("xy", (size,))))
        streamvit.convert(source, folder, max_shard_size=1000)
    work = shutil.copytree("older", Path("out")) / ".streamvit-00000000"
    shutil.copytree("newer", work / "new")
    (work / "old").mkdir()
    kill(work, sorted(os.listdir("older")))
    with pytest.raises(streamvit.Error, match="--overwrite"):
        streamvit.convert(source, "out/")
    assert files_in("out") == files_in(stays)
    assert not any(path.is_symlink() or path.is_dir() for path in Path("out").iterdir())

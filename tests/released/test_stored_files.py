"""What users have stored with version 0.1.0 still opens.

That version read or wrote every file in `0.1.0/`, so never edit one: migrate it. It ran with a
source's stamp cut down to its name, as here, since the real one differs on every disk.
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
from streamvit.io.files import File
from tests.released.sources import write_model_folder, write_sources
from tests.support.batches import batch, files_in, statuses
from tests.support.checkpoints import filled, interrupt, save

STORED = Path(__file__).with_name("0.1.0")


@pytest.fixture(autouse=True)
def _stamps_are_names(monkeypatch):
    monkeypatch.setattr(File, "stamp", lambda file: file.path.name)


@pytest.fixture
def outputs():
    write_sources()
    for path in STORED.glob("*.toml"):
        shutil.copy(path, ".")
    return list(statuses(batch()))


def test_a_batch_file_and_its_recipes_give_the_same_bytes(outputs):
    sums = (
        f"{hashlib.sha256(content).hexdigest()}  out/{name}\n"
        for name, content in sorted(files_in("out").items())
    )
    assert "".join(sums) == (STORED / "outputs.sha256").read_text()


def test_the_finished_jobs_of_a_ledger_are_not_redone(outputs):
    shutil.copy(STORED / "jobs.toml.ledger", ".")
    for line in Path("jobs.toml.ledger").read_text().splitlines():
        for name, stamp in json.loads(line).get("files", {}).items():
            os.utime(Path("out", name), ns=(0, int(stamp.split()[1])))
    assert statuses(batch()) == dict.fromkeys(outputs, "skipped")

    # A job that has changed is redone, and the ledger then has lines of both versions.
    Path("jobs.toml").write_text(Path("jobs.toml").read_text().replace("fp16", "bf16"))
    assert list(statuses(batch()).values()) == ["converted", *["skipped"] * 5]
    assert batch()["skipped"] == 6


def test_finished_folders_are_not_redone_though_they_would_have_other_files_today():
    write_model_folder()
    shutil.copy(STORED / "folders.toml", ".")
    shutil.copy(STORED / "folders.toml.ledger", ".")
    # Only the sizes and times of the weights are looked at, and the configs themselves.
    for line in Path("folders.toml.ledger").read_text().splitlines():
        for name, stamp in json.loads(line).get("files", {}).items():
            (size, time), path = map(int, stamp.split()), Path("out", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            is_config = path.name == "config.json"
            path.write_bytes((STORED / "config.json").read_bytes() if is_config else bytes(size))
            os.utime(path, ns=(0, time))
    assert list(statuses(batch("folders.toml")).values()) == ["skipped"] * 3
    Path("model/tokenizer.json").write_text("{ }")
    assert list(statuses(batch("folders.toml")).values()) == ["converted", "skipped", "skipped"]


@pytest.mark.usefixtures("small_units")
def test_a_half_written_output_is_finished():
    shapes = samples.jax_vit_shapes(samples.Stack(1, 64, 512, 2), image=8, patch=4, classes=5)
    np.savez("in.npz", **{name: np.full(shape, 0.5, "f4") for name, shape in shapes.items()})
    options = {"target": "timm", "dtype": "float16", "image_size": 16}
    shutil.copy(STORED / "journal", interrupt("in.npz", after=150_000, threads=1, **options))
    streamvit.convert("in.npz", "out.pth", **options)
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

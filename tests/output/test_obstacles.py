"""Places that cannot take the output."""

import errno
import os
import shutil

import pytest

import streamvit
from streamvit.tensor.arrays import Strided
from tests.support.checkpoints import filled, refusal, save
from tests.support.formats import LOADERS

pytestmark = pytest.mark.slow

WEIGHTS = filled({"weight": (3, 4), "bias": (3,), "scalar": ()})


@pytest.mark.parametrize("format", [*LOADERS, "shards"])
@pytest.mark.parametrize("obstacle", ["--overwrite", "free", "permissions"])
def test_an_output_is_refused_before_any_byte_moves(format, obstacle, monkeypatch):
    def deny(path, *arguments, **options):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: moved.append(name) or original(*given))

    source = save(WEIGHTS)
    output = "out/" if format == "shards" else f"out{LOADERS[format][0]}"
    options = {"format": None if format == "shards" else format}
    moved = []
    watch(Strided, "read")
    watch(os, "pwrite")
    streamvit.convert(source, output if obstacle == "--overwrite" else f"other/{output}", **options)
    assert set(moved) == {"read", "pwrite"}
    moved.clear()

    if obstacle == "free":
        usage = shutil.disk_usage(".")._replace(free=10)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    elif obstacle == "permissions":  # A folder's mode would not stop root.
        monkeypatch.setattr(os, "mkdir", deny)
    assert obstacle in refusal(source, output, **options)
    assert not moved

import errno
import mmap
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import streamvit
from bench import samples
from streamvit.engine import budget
from streamvit.io import files, system
from tests.support import expected
from tests.support.checkpoints import assert_same, filled, jax_vit, save
from tests.support.frameworks import load_in_mindspore, load_in_torch


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 64 * 1024)


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(300, 301), (1500, 1001), (20, 30_000), (90, 80, 130)])
def test_stripes_and_tiles_give_the_right_values_and_checksums(shape, dtype, monkeypatch):
    values = filled({"x": shape})["x"].T
    np.savez("in.npz", x=values)
    streamvit.convert("in.npz", "out.pth", dtype=dtype, threads=3)
    assert_same(load_in_torch("out.pth"), {"x": values.astype(dtype)})
    with zipfile.ZipFile("out.pth") as archive:
        assert archive.testzip() is None

    monkeypatch.setattr("streamvit.formats.mindspore._SLICE", 100_003)
    streamvit.convert("in.npz", "out.ckpt", dtype=dtype, threads=3)
    assert_same(load_in_mindspore("out.ckpt"), {"x": values.astype(dtype)})


@pytest.mark.parametrize("suffix", [".safetensors", ".ckpt", ".npz", ".pth"])
def test_the_bytes_depend_on_neither_threads_nor_slabs_nor_linux(suffix, monkeypatch):
    np.savez("in.npz", x=filled({"x": (3000, 1500)})["x"].T, y=np.arange(9))
    streamvit.convert("in.npz", f"one{suffix}", threads=1)
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 256 * 1024)
    monkeypatch.setattr(system, "_LIBC", None)
    monkeypatch.setattr(system, "_STATUS", Path("absent"))
    monkeypatch.delattr(os, "posix_fadvise")
    monkeypatch.delattr(os, "sched_getaffinity")
    report = streamvit.convert("in.npz", f"many{suffix}", threads=5)
    assert Path(f"one{suffix}").read_bytes() == Path(f"many{suffix}").read_bytes()
    assert report.peak_memory > 1 << 20


def test_short_reads_and_writes_are_continued(monkeypatch):
    source = save(jax_vit())
    preadv, pwrite = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, views, *at: preadv(file, [views[0][:7]], *at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:5], at))
    streamvit.convert(source, "out.pth", target="mmseg")
    assert_same(load_in_torch("out.pth"), expected.mmseg_vit(jax_vit()))


def fused_source():
    """Q, K and V are 256 KiB each."""
    shapes = samples.llava_shapes(samples.Llava(*[samples.Stack(1, 256, 512, 2)] * 2, 64, 8, 4))
    weights = filled(shapes)
    return save(weights), expected.mindformers_llava(weights)


def test_unchanged_bytes_go_from_small_mapped_windows(monkeypatch):
    (source, wanted), windows, reads = fused_source(), [], []
    map_window, preadv = files.map_window, os.preadv
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 256 * 1024)
    monkeypatch.setattr(
        files, "map_window", lambda file, span: windows.append(len(span)) or map_window(file, span)
    )
    monkeypatch.setattr(os, "preadv", lambda *given: reads.append(preadv(*given)) or reads[-1])
    streamvit.convert(source, "out.ckpt", target="mindspore")
    assert sum(windows) > 0.95 * source.stat().st_size > 20 * sum(reads)
    assert max(windows) == 128 * 1024
    assert_same(load_in_mindspore("out.ckpt"), wanted)


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_cold_source_or_one_that_cannot_be_mapped_is_read(monkeypatch, is_cached):
    def refuse(*arguments, **keywords):
        assert is_cached
        raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))

    source, wanted = fused_source()
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "mmap", refuse)
        patch.setattr(files, "is_cached", lambda *_: is_cached)
        streamvit.convert(source, "out.ckpt", target="mindspore")
    assert_same(load_in_mindspore("out.ckpt"), wanted)


SHRINKING = """
import os, sys
from streamvit.cli import main
from streamvit.io.files import File

def window_over_a_cut(file, span, window=File.window, cut=int(sys.argv.pop())):
    mapped = window(file, span)
    if span.stop == file.size:
        os.truncate(file.path, file.size - cut)
    return mapped

File.window = window_over_a_cut
main()
"""


# A cut inside the last page shows as zeros, and a longer one as pages that are gone.
@pytest.mark.parametrize("cut", [4, 300_000])
def test_a_source_that_shrinks_under_its_window_is_an_error_and_no_signal(cut):
    source = save(filled({"x": (1000, 100)}))
    command = [sys.executable, "-c", SHRINKING, "run", source, "out.ckpt", str(cut)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, os.listdir()) == (2, [source.name])
    assert "changed while it was being read" in result.stderr

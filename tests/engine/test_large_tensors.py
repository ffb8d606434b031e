"""Tensors far past the memory bound, and files past 4 GiB, in each format and a whole process."""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import streamvit
from tests.support import processes
from tests.support.formats import LOADERS, saved, with_zarr
from tests.support.processes import peak_mebibytes

pytestmark = pytest.mark.slow

COLUMNS = (1 << 15) + 1


def rows(stop, start=0):
    """Of 128 KiB each. A value tells its row, and they compress well enough to be saved quickly."""
    numbers, columns = np.ogrid[start:stop, :COLUMNS]
    return (numbers * 4).astype(np.int32) + (columns % 3).astype(np.int32)


def remove(path):
    shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink()


def assert_holds(found, large):
    assert (found.shape, found.dtype) == (large.shape, large.dtype)
    assert all(
        np.array_equal(found[n : n + 512], large[n : n + 512]) for n in range(0, len(large), 512)
    )


@pytest.mark.large
@pytest.mark.parametrize(
    ("saver", "format"),
    [
        ("torch", "orbax"),
        ("torch legacy", "flax"),
        ("torchscript", "pickle"),
        ("distributed", "mindspore"),
        ("npz deflated", "torch"),
        ("flax", "safetensors"),
        ("pickle 5", "npz"),
        ("orbax", "safetensors"),
        ("orbax zarr3", "torch"),
    ],
)
def test_one_tensor_of_256_mib(saver, format):
    large = rows(2048)
    suffix, load = LOADERS[format]
    assert peak_mebibytes(saved(saver, {"x": large}), f"out{suffix}", "--format", format) <= 100
    remove("in")
    assert_holds(load(f"out{suffix}")["x"], large)


@pytest.mark.large
def test_past_4_gib_from_each_format_to_the_next():
    """One tensor's size needs more than 32 bits, and so does the next one's offset."""
    count = 1 << 15
    source = saved("torch", {"x": rows(count), "z": np.arange(3)})
    for format in ["flax", "pickle", "mindspore", "safetensors", "orbax", "npz", "torch"]:
        output = f"{format}{LOADERS[format][0]}"
        assert peak_mebibytes(source, output, "--format", format) <= 100
        if format == "torch":
            with np.load(source) as loaded:
                assert_holds(loaded["x"][-1:], rows(count, count - 1))
                assert loaded["z"].tolist() == [0, 1, 2]
        remove(source)
        source = output
    loaded = torch.load(source, mmap=True, weights_only=True)
    assert (loaded["x"].shape, loaded["z"].tolist()) == ((count, COLUMNS), [0, 1, 2])
    for start in range(0, count, 64):
        assert_holds(loaded["x"][start : start + 64].numpy(), rows(start + 64, start))
    with zipfile.ZipFile(source) as archive:
        assert archive.testzip() is None


@pytest.mark.large
def test_a_transpose_of_a_stream_goes_through_a_scratch_file():
    part = rows(2048)
    assert peak_mebibytes(saved("npz deflated", {"x": part.T}), "out.pth") <= 100
    assert_holds(LOADERS["torch"][1]("out.pth")["x"], part.T)


@pytest.mark.parametrize("variety", [2, 1 << 31])
def test_a_codec_that_cannot_be_streamed_sets_a_floor(variety):
    values = np.random.default_rng(0).integers(variety, size=1 << 25, dtype=np.int32)
    source = with_zarr(values, "zarr", chunks=[len(values)], compressor={"id": "blosc"})
    refused = processes.streamvit("run", source, "out.npz", "--max-memory", "100MiB")
    assert (refused.returncode, "the codec of 'w'" in refused.stderr) == (2, True)
    lowest = int(re.search(r"--max-memory (\d+)MiB", refused.stderr)[1])
    assert lowest / 2 < peak_mebibytes(source, "out.npz", "--max-memory", f"{lowest}MiB") <= lowest
    assert_holds(streamvit.open("out.npz")["w"].numpy(), values)


@pytest.mark.parametrize("saver", ["orbax", "npz deflated"])
def test_a_stream_within_the_lowest_ceiling_and_the_address_space(saver):
    source = saved(saver, {"x": np.random.default_rng(0).random((4000, 4000), np.float32)})
    refused = processes.streamvit("run", source, "out.pth", "--max-memory", "20MiB")
    lowest = int(re.search(r"--max-memory (\d+)MiB", refused.stderr)[1])
    ceiling = ["--max-memory", f"{lowest}MiB", "--dtype", "bf16"]
    assert peak_mebibytes(source, "out.pth", *ceiling) <= lowest <= 100
    assert processes.streamvit("run", source, "out.ckpt", limits=f"-v {1 << 20}").returncode == 0

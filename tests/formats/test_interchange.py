"""Each format as its own library writes it, to each format as its own library reads it."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import streamvit
from tests.support.checkpoints import assert_same, filled, read, refusal, save, without
from tests.support.formats import CANNOT_SAVE_EMPTY, LOADERS, SAVERS, saved
from tests.support.frameworks import load_in_torch, numpy_dtype

COMMON = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
RARE = "complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"


def of_dtypes(names):
    values = np.arange(1, 16).reshape(3, 5)
    return {f"in_{name}": values.astype(numpy_dtype(name)) for name in names.split()}


WEIGHTS = of_dtypes(COMMON) | {
    "scalar": np.array(2.5, np.float32),
    "huge in bfloat16": np.array([1e30], ml_dtypes.bfloat16),
    "[bold]é/ü": np.ones((1, 2, 1, 3), np.int8),
    "zeros": np.zeros(3, np.float32),
}
EMPTY = {"empty": np.zeros((0, 3), np.float32)}


@pytest.fixture(scope="module", params=SAVERS)
def source(request, tmp_path_factory):
    """With no suffix to go by, and with an empty tensor wherever its library saves one."""
    weights = WEIGHTS if request.param in CANNOT_SAVE_EMPTY else WEIGHTS | EMPTY
    return saved(request.param, weights, tmp_path_factory.mktemp("source") / "in"), weights


@pytest.mark.parametrize("format", LOADERS)
def test_every_pair(source, format):
    path, weights = source
    suffix, load = LOADERS[format]
    streamvit.convert(path, f"out{suffix}", format=format)
    assert_same(load(f"out{suffix}"), weights)
    assert_same(read(f"out{suffix}"), weights)


@pytest.mark.parametrize("format", ["safetensors", "torch", "flax", "pickle", "orbax"])
def test_rare_dtypes(format):
    suffix, load = LOADERS[format]
    weights = of_dtypes(RARE if format == "safetensors" else f"{RARE} complex128")
    streamvit.convert(saved("torch", weights), f"out{suffix}", format=format)
    assert_same(load(f"out{suffix}"), weights)
    assert_same(read(f"out{suffix}"), weights)


@pytest.mark.parametrize("format", [name for name in LOADERS if name != "orbax"])
def test_any_format_makes_a_folder_of_shards(format):
    weights = filled({"a": (100,), "b": (100,), "c": (400,), "d": (10,), "e": (10,)})
    report = streamvit.convert(save(weights), "out/", format=format, max_shard_size="1KB")
    *shards, index_path = map(Path, report.files)
    assert sorted(Path("out").iterdir()) == sorted([*shards, index_path])
    loaded = [LOADERS[format][1](shard) for shard in shards]
    assert [sorted(shard) for shard in loaded] == [["a", "b"], ["c"], ["d", "e"]]
    assert_same(loaded[0] | loaded[1] | loaded[2], weights)
    assert json.loads(index_path.read_text()) == {
        "metadata": {"total_size": 2480},
        "weight_map": {name: shards[n].name for n in range(3) for name in loaded[n]},
    }
    assert_same(read("out"), weights)


def test_torch_maps_our_file_and_its_crcs_are_right():
    streamvit.convert(save(WEIGHTS), "out.pth")
    assert_same(load_in_torch("out.pth", mmap=True), WEIGHTS)
    mapped = torch.load("out.pth", mmap=True, weights_only=True)
    assert {tensor.data_ptr() % 64 for tensor in mapped.values()} == {0}
    with zipfile.ZipFile("out.pth") as archive:
        assert archive.testzip() is None


def test_mindspore_loads_our_safetensors():
    import mindspore

    weights = of_dtypes("int8 float16 float32 int64")
    streamvit.convert(save(weights), "out.safetensors")
    loaded = mindspore.load_checkpoint("out.safetensors", format="safetensors")
    assert_same({name: value.asnumpy() for name, value in loaded.items()}, weights)


@pytest.mark.parametrize("format", ["flax", "orbax"])
@pytest.mark.parametrize("names", [["a", "a/b"], ["a/b/c", "a/b"], ["a/" * 200]])
def test_names_that_make_no_tree(format, names):
    source = saved("npz", dict.fromkeys(names, np.ones(1)))
    assert "does not fit in a tree" in refusal(source, "out", format=format)


def test_flax_chunks_go_both_ways(monkeypatch):
    monkeypatch.setattr("flax.serialization.MAX_CHUNK_SIZE", 100)
    monkeypatch.setattr("streamvit.formats.flax._CHUNK", 64)
    weights = filled({"a/large": (30, 11), "a/small": (3,)})
    streamvit.convert(saved("flax", weights), "out.msgpack")
    assert all(b"chunked_array" in Path(name).read_bytes() for name in ("in", "out.msgpack"))
    assert_same(LOADERS["flax"][1]("out.msgpack"), weights)


@pytest.mark.network
def test_pickles_pass_between_numpy_1_and_2():
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", "old", "numpy==1.26.4"]
    subprocess.run([sys.executable, *install], check=True)
    weights = without(WEIGHTS | EMPTY, "bfloat16")
    streamvit.convert(save(weights), "out.pkl")
    script = (
        "import pickle, numpy; assert numpy.__version__ == '1.26.4';"
        "arrays = pickle.load(open('../out.pkl', 'rb'));"
        "assert all(array.flags.writeable for array in arrays.values());"
        "numpy.savez('../seen.npz', **arrays); pickle.dump(arrays, open('../old.pkl', 'wb'), 5)"
    )
    subprocess.run([sys.executable, "-c", script], cwd="old", check=True)
    assert_same(dict(np.load("seen.npz")), weights)
    assert_same(read("old.pkl"), weights)

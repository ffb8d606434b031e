"""Each format as its own library writes it, to each format as its own library reads it."""

import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import streamvit
from tests.support.checkpoints import assert_same, filled, read, refusal, save
from tests.support.frameworks import from_torch, load_in_mindspore, load_in_torch, numpy_dtype

COMMON = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
RARE = "complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"


def of_dtypes(names):
    values = np.arange(1, 16).reshape(3, 5)
    return {name: values.astype(numpy_dtype(name)) for name in names.split()}


WEIGHTS = of_dtypes(COMMON) | {
    "scalar": np.array(2.5, np.float32),
    "huge in bfloat16": np.array([1e30], ml_dtypes.bfloat16),
    "[bold]é/ü.x": np.ones((1, 2, 1, 3), np.int8),
}


def save_with_mindspore(weights, path):
    import mindspore

    def tensor(value):
        if value.dtype == ml_dtypes.bfloat16:
            return mindspore.Tensor(value.astype(np.float32)).astype(mindspore.bfloat16)
        return mindspore.Tensor(value)

    mindspore.save_checkpoint([{"name": k, "data": tensor(v)} for k, v in weights.items()], path)


def load_in_numpy(path):
    with np.load(path) as loaded:
        return {k: v.view(ml_dtypes.bfloat16) if v.dtype == "V2" else v for k, v in loaded.items()}


def load_in_safetensors(path):
    return {k: from_torch(v) for k, v in safetensors.torch.load_file(path).items()}


SAVERS = {
    ".safetensors": save,
    ".ckpt": save_with_mindspore,
    ".npz": lambda weights, path: np.savez(path, **weights),
}
LOADERS = {
    "safetensors": (".safetensors", load_in_safetensors),
    "mindspore": (".ckpt", load_in_mindspore),
    "npz": (".npz", load_in_numpy),
    "torch": (".pth", load_in_torch),
}


@pytest.mark.parametrize("format", LOADERS)
@pytest.mark.parametrize("source", SAVERS)
def test_every_pair(source, format):
    suffix, load = LOADERS[format]
    SAVERS[source](WEIGHTS, f"in{source}")
    Path(f"in{source}").rename("misnamed.pt")
    streamvit.convert("misnamed.pt", f"out{suffix}")
    assert_same(load(f"out{suffix}"), WEIGHTS)


@pytest.mark.parametrize("format", LOADERS)
def test_empty_tensors(format):
    suffix, load = LOADERS[format]
    weights = {"empty": np.zeros((0, 3), np.float32), "other": np.ones(2, np.float32)}
    streamvit.convert(save(weights), f"out{suffix}")
    assert_same(load(f"out{suffix}"), weights)


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_rare_dtypes(format):
    suffix, load = LOADERS[format]
    weights = of_dtypes(RARE)
    streamvit.convert(save(weights), f"out{suffix}")
    assert_same(load(f"out{suffix}"), weights)


@pytest.mark.parametrize("output", ["out.ckpt", "out.npz"])
def test_a_dtype_that_the_format_cannot_hold(output):
    message = refusal(save(of_dtypes("float8_e5m2")), output)
    assert "'float8_e5m2'" in message
    assert "safetensors, torch" in message


@pytest.mark.parametrize("format", LOADERS)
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
    if format != "torch":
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


def test_fortran_order_in_npz():
    weights = {"x": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4))}
    np.savez("in.npz", **weights)
    assert_same(read("in.npz"), weights)

import inspect
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import streamvit
from streamvit.sizes import parse_size
from tests.support import expected
from tests.support.checkpoints import assert_same, filled, jax_vit, llava, save, without
from tests.support.frameworks import from_torch

VALUES = filled({"x": (4, 5, 6)}, ml_dtypes.bfloat16)["x"]


def test_open_is_a_mapping_of_lazy_tensors():
    with streamvit.open(save({"x": VALUES})) as checkpoint:
        assert isinstance(checkpoint, streamvit.Checkpoint)
        assert list(checkpoint) == ["x"]
        tensor = checkpoint["x"]
        assert (tensor.name, tensor.shape, tensor.dtype) == ("x", (4, 5, 6), "bfloat16")
        assert np.asarray(tensor).tobytes() == VALUES.tobytes()
        assert tensor.nbytes == 240
        assert tensor.torch().dtype == torch.bfloat16


@pytest.mark.parametrize(
    "key", [0, -1, (), (1, 2, 3), np.s_[0, :4], np.s_[..., 1::2], np.s_[1, ..., -2], np.s_[3:1, 9:]]
)
def test_a_region(key):
    region = streamvit.open(save({"x": VALUES}))["x"][key]
    assert_same({"x": region.numpy()}, {"x": np.asarray(VALUES[key])})
    assert_same({"x": from_torch(region.torch())}, {"x": np.asarray(VALUES[key])})


@pytest.mark.parametrize("key", [4, -5, (0, 0, 0, 0), np.s_[::-1], np.s_[..., 0, ...], True])
def test_a_bad_index(key):
    with pytest.raises(IndexError):
        streamvit.open(save({"x": VALUES}))["x"][key]


def test_only_the_region_is_read(monkeypatch):
    source, counts, preadv = save(filled({"x": (1000, 1000)})), [], os.preadv

    def counting(*arguments):
        counts.append(preadv(*arguments))
        return counts[-1]

    monkeypatch.setattr(os, "preadv", counting)
    [tensor] = streamvit.stream(source, dtype="fp16")
    assert sum(counts) < 50_000
    counts.clear()
    tensor[7:9].numpy()
    assert counts == [8000]


def test_open_wraps_a_mapping():
    matrix = torch.arange(12.0).reshape(3, 4)
    live = {
        "view": matrix.to(torch.bfloat16).T[1:],
        "parameter": torch.nn.Parameter(matrix),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "scalar": torch.tensor(True),
    }
    arrays = {
        "swapped": np.arange(6, dtype=">i4").reshape(2, 3).T,
        "one": np.float16(1),
        "x": VALUES,
    }
    checkpoint = streamvit.open({"model": live | arrays, "epoch": 3})
    matrix[0, 0] = 7  # Nothing was copied.
    wanted = {name: from_torch(value) for name, value in live.items()} | arrays
    wanted["swapped"] = wanted["swapped"].astype("<i4")
    assert_same({name: tensor.numpy() for name, tensor in checkpoint.items()}, wanted)
    assert checkpoint["view"][1:, ::2].torch().tolist() == [[2, 10], [3, 11]]


@pytest.mark.parametrize(
    "value", [np.array(["text"]), torch.eye(2).to_sparse(), torch.empty(1, device="meta")]
)
def test_a_mapping_with_what_is_no_dense_tensor(value):
    with pytest.raises(streamvit.Error, match="'x'"):
        streamvit.open({"x": value})


def test_streamed_tensors_are_plain_data():
    tensors = list(streamvit.stream(save(jax_vit()), target="mmseg", dtype="fp16"))
    found = {tensor.name: tensor.numpy() for tensor in pickle.loads(pickle.dumps(tensors))}
    assert_same(found, {k: v.astype("float16") for k, v in expected.mmseg_vit(jax_vit()).items()})


def test_stream_is_a_generator():
    tensors = streamvit.stream(save(llava()), target="mindspore")
    assert inspect.isgenerator(tensors)
    assert isinstance(next(tensors), streamvit.Tensor)
    tensors.close()
    assert list(tensors) == []


def test_stream_refuses_before_its_first_tensor():
    with pytest.raises(streamvit.Error, match="incomplete"):
        streamvit.stream(save(without(llava(), "linear_2")), target="mindspore")


@pytest.mark.parametrize(
    ("text", "size"),
    [("96MiB", 96 << 20), ("2G", 2 << 30), ("2GB", 2 * 10**9), (" 1.5 kib", 1536), (77, 77)],
)
def test_sizes(text, size):
    assert parse_size("--size", text) == size


@pytest.mark.parametrize("text", ["", "0", "-1M", "1e9", "5 bytes", "1,5G", "MiB"])
def test_bad_sizes(text):
    with pytest.raises(streamvit.Error, match="--size"):
        parse_size("--size", text)

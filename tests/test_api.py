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
    source, counts, preadv = save(llava()), [], os.preadv

    def counting(*arguments):
        counts.append(preadv(*arguments))
        return counts[-1]

    monkeypatch.setattr(os, "preadv", counting)
    fused = next(t for t in streamvit.stream(source, target="mindspore") if "in_proj.w" in t.name)
    assert counts == []
    fused[7:9].numpy()
    assert counts == [32, 32]


def test_streamed_tensors_are_plain_data():
    tensors = list(streamvit.stream(save(jax_vit()), target="mmseg", dtype="fp16"))
    found = {tensor.name: tensor.numpy() for tensor in pickle.loads(pickle.dumps(tensors))}
    assert_same(found, {k: v.astype("float16") for k, v in expected.mmseg_vit(jax_vit()).items()})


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

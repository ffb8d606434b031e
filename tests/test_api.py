import inspect
import json
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import streamvit
from bench import samples
from streamvit.sizes import parse_size
from tests.support import expected, processes
from tests.support.checkpoints import (
    assert_same,
    filled,
    jax_vit,
    llava,
    refusal,
    save,
    timm_vit,
    without,
)
from tests.support.frameworks import from_torch

VALUES = filled({"x": (4, 5, 6)}, ml_dtypes.bfloat16)["x"]


def shard_in(folder):
    [path] = Path(folder).glob("*.safetensors")
    return load_file(path)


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


@pytest.mark.parametrize("function", [streamvit.open, streamvit.stream])
def test_convert_takes_what_open_and_stream_give(function):
    streamvit.convert(save(llava()), "wanted.ckpt", target="mindspore")
    streamvit.convert(function("in.safetensors"), "found.ckpt", target="mindspore")
    assert Path("found.ckpt").read_bytes() == Path("wanted.ckpt").read_bytes()


def test_convert_takes_a_filtered_stream():
    tensors = streamvit.stream(save(jax_vit()), target="mmseg")
    streamvit.convert((each for each in tensors if "ffn" not in each.name), "out.safetensors")
    assert_same(load_file("out.safetensors"), without(expected.mmseg_vit(jax_vit()), "ffn"))


def test_convert_takes_a_mixed_mapping():
    stored, live = filled({"x": (4, 6)})["x"], torch.arange(6.0).reshape(2, 3)
    lazy = streamvit.open(save({"x": stored}))["x"]
    mixed = {"a": lazy, "b": lazy[1:, ::2], "c": stored.T, "d": torch.nn.Parameter(live).T}
    others = {"e": np.int64(7), "epoch": 3, "norm._extra_state": None}
    report = streamvit.convert(mixed | others, "out.safetensors", dtype="float16")
    wanted = {"a": stored, "b": stored[1:, ::2], "c": stored.T, "d": live.numpy().T}
    wanted = {name: each.astype("float16") for name, each in wanted.items()} | {"e": np.array(7)}
    assert_same(load_file("out.safetensors"), wanted)
    assert "'epoch'" in str(report.notes)


def test_a_new_head_and_the_config_of_the_source():
    streamvit.convert(timm_vit(), "model/", target="hf", heads=3)
    head = filled({"classifier.weight": (10, 12), "classifier.bias": (10,)})
    with streamvit.open("model/") as checkpoint:
        streamvit.convert(dict(checkpoint) | head, "out/", config="model/", dtype="bfloat16")
    wanted = shard_in("model") | head
    wanted = {name: each.astype(ml_dtypes.bfloat16) for name, each in wanted.items()}
    assert_same(shard_in("out"), wanted)
    config = json.loads(Path("out/config.json").read_text())
    assert (config["num_attention_heads"], config["num_labels"]) == (3, 10)


def test_a_tensor_that_the_model_has_no_name_for_is_written_with_the_config():
    streamvit.convert(timm_vit(), "model/", target="hf", heads=3)
    head = {"head.weight": np.zeros((10, 768), "float32")}
    with streamvit.open("model/") as checkpoint:
        streamvit.convert(dict(checkpoint) | head, "out/", config="model/", dtype="bfloat16")
    written = shard_in("out")
    assert written.keys() == {*checkpoint, "head.weight"}
    assert_same({"x": written["head.weight"]}, {"x": np.zeros((10, 768), ml_dtypes.bfloat16)})
    assert json.loads(Path("out/config.json").read_text())["num_attention_heads"] == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("head.bias", [0.0, 1.0]),
        ("head.bias", None),
        ("head.bias", "zeros"),
        ("bias", SimpleNamespace(shape=(2,), dtype="float32")),
        ("bias", np.array([None])),
        ("bias", torch.empty(2, device="meta")),
    ],
)
def test_convert_refuses_a_value_that_is_no_weight(name, value):
    assert repr(name) in refusal({"x": VALUES, name: value})


def test_convert_refuses_what_is_no_source():
    tensor = streamvit.open(save({"x": VALUES}))["x"]
    assert "state_dict()" in refusal(torch.nn.Linear(2, 2))
    assert "mapping" in refusal(tensor)
    assert "mapping" in refusal([VALUES])
    assert "two tensors named 'x'" in refusal([tensor, tensor])
    assert "no tensors" in refusal(iter([]))


@pytest.mark.parametrize("output", ["model/model.safetensors", "model/"])
def test_the_output_cannot_replace_the_files_of_its_tensors(output):
    save({"x": VALUES}, "model/model.safetensors")
    edited = dict(streamvit.open("model/")) | {"y": VALUES}
    assert "source" in refusal(edited, output, overwrite=True)


def test_a_file_that_changes_after_it_is_opened_is_refused():
    checkpoint = streamvit.open(save({"x": VALUES}))
    save({"first": VALUES, "x": VALUES})
    assert "changed" in refusal(checkpoint)


@pytest.mark.slow
def test_untouched_tensors_stay_lazy(monkeypatch):
    samples.write_npz(Path("in.npz"), {"a": (8192, 8192), "b": (8192, 8192), "head": (2,)})
    program = (
        "import numpy, streamvit\n"
        "edited = dict(streamvit.open('in.npz')) | {'head': numpy.ones(3, 'float32')}\n"
        "streamvit.convert(edited, 'out.npz', dtype='float16')"
    )
    monkeypatch.setattr(processes, "COMMAND", [sys.executable, "-c", program])
    assert processes.peak_of() <= 100
    written = np.load("out.npz")
    assert written["head"].tolist() == [1, 1, 1]
    assert np.array_equal(written["b"], np.load("in.npz")["b"].astype("float16"))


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

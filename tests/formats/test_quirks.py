"""What other libraries write, or would make of our output, beyond their formats' plain cases."""

import json
import pickle
import pickletools
import random
import struct
from pathlib import Path

import mindspore
import numpy as np
import orbax.checkpoint as orbax
import pytest
import torch

import streamvit
from streamvit.formats.common import pickle_census
from streamvit.io import json_documents, limits
from streamvit.io.files import File, FileBytes
from tests.support.checkpoints import assert_same, filled, read, refusal, save
from tests.support.doubts import accepting
from tests.support.frameworks import from_torch
from tests.support.servers import serving

WEIGHTS = filled({"w": (30, 7), "b": (7,)})


def save_in_mindspore(tensors, **options):
    entries = [{"name": name, "data": value} for name, value in tensors.items()]
    mindspore.save_checkpoint(entries, "in.safetensors", format="safetensors", **options)
    return Path("in.safetensors")


def test_mindspores_int4_in_safetensors_is_not_taken_for_int8():
    packed = mindspore.Tensor(np.ones((2, 2), np.int8), dtype=mindspore.qint4x2)
    assert "'Int4'" in refusal(save_in_mindspore({"q": packed}))


def test_mindspores_crc_in_safetensors_is_checked():
    # The data lies in another order than the names, and MindSpore sums an integer scalar oddly.
    weights = WEIGHTS | {"a": np.arange(5, dtype="i1"), "step": np.array(1000), "z": np.array(0.5)}
    tensors = {name: mindspore.Tensor(value) for name, value in weights.items()}
    source = save_in_mindspore(tensors, crc_check=True)
    streamvit.convert(source, "good.npz")
    assert_same(dict(np.load("good.npz")), weights)
    with serving() as web:
        streamvit.convert(f"{web.url}/{source}", "fetched.npz", only=["w"])
    content = bytearray(source.read_bytes())
    content[-1] ^= 1
    source.write_bytes(content)
    assert "checksum" in refusal(source)


class OnXla:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        stored = self.tensor.float() if self.tensor.dtype == torch.bfloat16 else self.tensor
        arguments = (stored.numpy(), self.tensor.dtype, "cpu", False)
        return torch._utils._rebuild_device_tensor_from_numpy, arguments


@pytest.mark.parametrize("function", [b"_rebuild_device_tensor_from_numpy", b"_rebuild_xla_tensor"])
def test_xla_tensors_of_older_torch(function):
    values = torch.from_numpy(WEIGHTS["w"])
    tensors = {"w": values, "half": values.bfloat16(), "turned": values.T, "n": torch.arange(3)}
    state = {name: OnXla(each) for name, each in tensors.items()}
    torch.save(state, "in", _use_new_zipfile_serialization=False)
    content = Path("in").read_bytes()
    Path("in").write_bytes(content.replace(b"_rebuild_device_tensor_from_numpy", function))
    loaded = torch.load("in", weights_only=False)
    assert_same(read("in"), {name: from_torch(each) for name, each in loaded.items()})


def two_steps(**options):
    with orbax.CheckpointManager(Path("in").absolute(), **options) as manager:
        for step in (1, 2):
            manager.save(step, args=orbax.args.StandardSave({"w": np.full(3, step)}))


@pytest.mark.slow
def test_an_orbax_step_counts_once_its_file_commits_it():
    from orbax.checkpoint._src.path.atomicity import CommitFileTemporaryPath

    two_steps(options=orbax.CheckpointManagerOptions(temporary_path_class=CommitFileTemporaryPath))
    assert_same(read("in"), {"w": np.full(3, 2)})
    Path("in/2/commit_success.txt").unlink()
    report = streamvit.convert("in", "out.npz")
    assert_same(dict(np.load("out.npz")), {"w": np.full(3, 1)})
    assert any("Passed over '2'" in note for note in report.notes)


@pytest.mark.slow
def test_an_orbax_step_that_was_never_committed_is_a_doubt():
    two_steps()
    assert not streamvit.convert("in", "sound.npz").warnings
    for marker in Path("in").glob("*/commit_success.txt"):
        marker.unlink()
    path = Path("in/2/_CHECKPOINT_METADATA")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"commit_timestamp_nsecs": None}))
    assert "did not finish" in accepting("unfinished-save", "in", "out.npz")[0]
    assert_same(read("in/1"), {"w": np.full(3, 1)})


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_a_pickled_member_of_an_npz_is_left_out(savez):
    savez("in.npz", **WEIGHTS, settings={"rate": 0.1})
    report = streamvit.convert("in.npz", "out.npz")
    assert_same(dict(np.load("out.npz")), WEIGHTS)
    assert "'settings'" in report.notes[0]


@pytest.mark.parametrize("name", ["__msgpack_chunked_array__", "a/__msgpack_chunked_array__/b"])
def test_the_key_that_flax_reserves(name):
    assert "Flax reserves" in refusal(save({name: WEIGHTS["b"]}), "out.msgpack")


def test_names_that_numpy_would_confuse():
    source = save({"a": WEIGHTS["w"], "a.npy": WEIGHTS["b"]})
    assert "values of 'a' for 'a.npy'" in refusal(source, "out.npz")
    streamvit.convert(source, "out.npz", drop=["a"])
    assert_same({"b": np.load("out.npz")["a.npy"]}, {"b": WEIGHTS["b"]})


def test_a_streamed_header_keeps_the_metadata_that_matters(monkeypatch):
    monkeypatch.setattr(json_documents, "SMALL", 0)
    monkeypatch.setattr(json_documents, "PIECE", 100)
    weights = filled({f"w{number}": (2,) for number in range(20)})
    content = save(weights).read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]

    def with_metadata(**metadata):
        header = json.dumps(json.loads(content[8:end]) | {"__metadata__": metadata}).encode()
        Path("edited").write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
        return "edited"

    assert_same(read(with_metadata(notes="," * 500)), weights)
    assert "'Int4'" in refusal(with_metadata(notes="," * 500, w7="Int4"))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickles_instructions_are_counted_as_pickletools_lists_them(protocol, monkeypatch):
    rng = random.Random(protocol)
    sizes = [rng.choice([0, 1, 46, 255, 256, 9000]) for _ in range(200)]
    value = [("." * n, b"." * n, bytearray(n), 1 << n, n / 2, np.ones(n, "u1")) for n in sizes]
    content = pickle.dumps(value, protocol)
    count = len(list(pickletools.genops(content))) - 1  # All but the last, which stops it.
    Path("in").write_bytes(content + b"N" * 100)
    data = FileBytes.whole(File.at(Path("in")))
    monkeypatch.setattr(limits, "MOST_ENTRIES", 1000)
    monkeypatch.setattr(pickle_census, "MOST_INSTRUCTIONS", count)
    pickle_census.check(data)
    monkeypatch.setattr(pickle_census, "MOST_INSTRUCTIONS", count - 1)
    with pytest.raises(streamvit.Error, match=f"{count:,} instructions"):
        pickle_census.check(data)

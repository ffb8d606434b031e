import filecmp
from pathlib import Path

import mindspore
import numpy as np
import pytest

import streamvit
from streamvit.formats import mindspore as format
from tests.support.checkpoints import assert_same, filled, read, refusal, save
from tests.support.frameworks import load_in_mindspore

WEIGHTS = filled({"w": (30, 7), "b": (7,)})


def save_checkpoint(weights, **options):
    entries = [{"name": name, "data": mindspore.Tensor(value)} for name, value in weights.items()]
    mindspore.save_checkpoint(entries, "in.ckpt", **options)
    return Path("in.ckpt")


@pytest.mark.slow
def test_a_tensor_past_512_mib_goes_both_ways_byte_for_byte():
    weights = {"large": np.arange(135_000_000, dtype=np.int32).reshape(-1, 1000)} | WEIGHTS
    streamvit.convert(save_checkpoint(weights), "between.npz")
    assert_same(dict(np.load("between.npz")), weights)
    report = streamvit.convert("between.npz", "out.ckpt")
    assert filecmp.cmp("in.ckpt", "out.ckpt", shallow=False)
    assert "1.0 GiB" in report.notes[0]
    assert "--max-shard-size" in report.notes[0]


def test_slices_may_cut_an_element(monkeypatch):
    monkeypatch.setattr(format, "_SLICE", 5)
    streamvit.convert(save(WEIGHTS), "out.ckpt")
    assert Path("out.ckpt").read_bytes().count(b"Float32") == 168 + 6
    assert_same(load_in_mindspore("out.ckpt"), WEIGHTS)
    assert_same(read("out.ckpt"), WEIGHTS)


def test_the_crc_trailer_is_checked():
    source = save_checkpoint(WEIGHTS, crc_check=True)
    streamvit.convert(source, "good.npz")
    assert_same(dict(np.load("good.npz")), WEIGHTS)
    content = bytearray(source.read_bytes())
    content[100] ^= 1
    source.write_bytes(content)
    assert "checksum" in refusal(source)


def test_appended_numbers_are_scalars_and_text_is_reported():
    source = save_checkpoint(WEIGHTS, append_dict={"epoch": 3, "author": "me"})
    report = streamvit.convert(source, "out.npz")
    assert_same(dict(np.load("out.npz")), WEIGHTS | {"epoch": np.array(3)})
    assert "'author'" in report.notes[0]


@pytest.mark.parametrize(
    ("axes", "shape"), [(b"\x08\x00", ()), (b"\x0a\x02\x01\x01", (1, 1))], ids=["old", "packed"]
)
def test_other_spellings_of_a_shape(axes, shape):
    tensor = axes + b"\x12\x04Int8\x1a\x01\x07"
    entry = b"\x0a\x01x\x12" + bytes([len(tensor)]) + tensor
    Path("in.ckpt").write_bytes(b"\x0a" + bytes([len(entry)]) + entry)
    expected = {"x": np.full(shape, 7, np.int8)}
    assert_same(load_in_mindspore("in.ckpt"), expected)
    assert_same(read("in.ckpt"), expected)

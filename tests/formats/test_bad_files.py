import json
import pickle
import random
import re
import struct
import tracemalloc
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import streamvit
from tests.support.checkpoints import assert_same, filled, read, refusal, save
from tests.support.formats import SAVERS, saved

WEIGHTS = filled({"weight": (3, 4), "bias": (3,), "scalar": ()})
FOLDERS = ("orbax", "distributed")


def corruptions(content, generator, count):
    for _ in range(count // 5):
        yield content[: generator.randrange(len(content))]
    for _ in range(count):
        variant = bytearray(content)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(variant))
            likely = [generator.choice(content), generator.choice(b"\x00\xff\x80-9([.'")]
            variant[at] = generator.choice([generator.randrange(256), variant[at] ^ 1, *likely])
        yield variant


@pytest.mark.slow
@pytest.mark.parametrize("saver", SAVERS)
def test_a_cut_or_corrupted_checkpoint_is_refused_or_read(saver, is_full):
    rounds = 500 if is_full else 150
    source = saved(saver, WEIGHTS)
    if saver in ("torch", "torchscript"):  # Or the checksum would catch all before the parser.
        drop_checksums(source)
    files = [path for path in [source, *sorted(source.rglob("*"))] if path.is_file()]
    files = [path for path in files if path.stat().st_size]
    generator = random.Random(0)
    outcomes = Counter()
    tracemalloc.start()
    try:
        for path in files:
            content = path.read_bytes()
            for variant in corruptions(content, generator, rounds // len(files)):
                path.write_bytes(variant)
                outcomes[is_readable(source)] += 1
            path.write_bytes(content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert outcomes[True]
    assert outcomes[False]
    assert peak < 64 << 20


def is_readable(source):
    try:
        read(source)
    except streamvit.Error:
        return False
    return True


def drop_checksums(path):
    path.write_bytes(re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", path.read_bytes()))


@pytest.mark.parametrize("saver", ["npz", "torch", "distributed"])
def test_a_flipped_bit_fails_its_checksum(saver):
    source = saved(saver, WEIGHTS)
    path = next(source.glob("*.distcp"), source)
    content = bytearray(path.read_bytes())
    content[content.index(WEIGHTS["bias"].tobytes())] ^= 1
    path.write_bytes(content)
    assert "checksum" in refusal(source)


def test_a_deflated_member_is_held_to_its_checksum():
    path = saved("npz deflated", filled({"x": (1000, 1000)}))
    path.write_bytes(re.sub(rb"(?s)(PK\x01\x02-.{11}).{4}", rb"\1abcd", path.read_bytes()))
    assert "checksum of 'x.npy'" in refusal(path)


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(shape=[5])}, "takes 5 bytes"),
        ({"a": entry(shape=[-2, -2])}, "impossible shape"),
        ({"a": entry(shape=[4.0])}, "impossible shape"),
        ({"a": entry(), "b": entry(shape=[0, 2**62, 4], offsets=[4, 4])}, "impossible shape"),
        ({"a": entry(shape=[4] + [1] * 40)}, "past a limit"),
        ({"a" * 2000: entry()}, "past a limit"),
        ({"\ud800": entry()}, "not valid Unicode"),
        ({"a": entry(), "b": entry()}, "does not start where"),
        ({"a": entry(shape=[3], offsets=[0, 3])}, "follow its last tensor"),
        ({"a": entry(dtype="F4")}, "'F4'"),
        ({"a": None}, "lacks a valid"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ('{"a": ' + "[" * 100_000, "levels of nesting"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_safetensors_headers(header, cause):
    encoded = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path("in").write_bytes(struct.pack("<Q", len(encoded)) + encoded + b"data")
    assert cause in refusal("in")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html>", "web page"),
        (bytes(4096), "unfinished download"),
        (b"GGUF\x03\x00\x00\x00", "truncated"),
        (pickle.dumps({"x": 1}, 0), "protocol 0 or 1"),
        (b"Entry not found", "Entry not found"),
        (struct.pack("<Q", 1 << 31) + b"{", "past a limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_something_else(content, cause):
    Path("model.safetensors").write_bytes(content)
    assert cause in refusal("model.safetensors")


def test_forms_that_are_not_read_are_named():
    for name, method, cause in [("x.npy", zipfile.ZIP_LZMA, "deflate"), ("x.txt", 0, "Unpack")]:
        with zipfile.ZipFile("in.zip", "w", method) as archive:
            archive.writestr(name, "content")
        assert cause in refusal("in.zip")
    np.savez("objects.npz", x=np.array([print]))
    assert "holds no tensors. Check" in refusal("objects.npz")
    assert "no tensors" in refusal(save({}))


@pytest.mark.parametrize("length", [0x280, 0xA0A])
def test_a_header_length_that_looks_like_another_format(length):
    encoded = json.dumps({"a": entry()}).ljust(length).encode()
    Path("in").write_bytes(struct.pack("<Q", length) + encoded + b"data")
    assert_same(read("in"), {"a": np.frombuffer(b"data", np.uint8)})

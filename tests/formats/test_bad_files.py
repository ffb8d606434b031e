import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import streamvit
from tests.support.checkpoints import assert_same, filled, read, refusal, save

WEIGHTS = filled({"weight": (3, 4), "bias": (3,), "scalar": ()})
READABLE = ["in.safetensors", "in.ckpt", "in.npz"]


def sound_file(name):
    streamvit.convert(save(WEIGHTS, "origin.safetensors"), name)
    return Path(name).read_bytes()


@pytest.mark.parametrize("name", READABLE)
def test_a_file_one_byte_short(name):
    content = sound_file(name)
    Path(name).write_bytes(content[:-1])
    message = refusal(name)
    assert name in message
    assert "truncated" in message
    if name != "in.npz":  # A zip archive keeps its size at its end.
        assert f"{len(content)} bytes, and has {len(content) - 1}" in message


@pytest.mark.parametrize("name", READABLE)
def test_a_cut_or_corrupted_file_is_refused_or_read(name):
    content = sound_file(name)
    generator = random.Random(0)
    variants = [content[:length] for length in range(len(content))]
    for _ in range(3000):
        variant = bytearray(content)
        for _ in range(generator.randint(1, 3)):
            byte = generator.choice([generator.randrange(256), *b"\x00\xff\x80-9([.'"])
            variant[generator.randrange(len(variant))] = byte
        variants.append(variant)

    refused = 0
    for variant in variants:
        Path(name).write_bytes(variant)
        try:
            assert sum(value.nbytes for value in read(name).values()) < len(variant)
        except streamvit.Error:
            refused += 1
    assert len(content) < refused < len(variants)


def test_a_flipped_bit_in_an_npz_fails_its_checksum():
    content = bytearray(sound_file("in.npz"))
    content[content.index(WEIGHTS["bias"].tobytes())] ^= 1
    Path("in.npz").write_bytes(content)
    assert "checksum of 'bias.npy'" in refusal("in.npz")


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
        ('{"a": ' + "[" * 100_000, "nested too deeply"),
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
        (b"GGUF\x03\x00\x00\x00", "GGUF"),
        (b"Entry not found", "Entry not found"),
        (struct.pack("<Q", 1 << 31) + b"{", "past a limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_something_else(content, cause):
    Path("model.safetensors").write_bytes(content)
    assert cause in refusal("model.safetensors")


def test_forms_that_are_not_read_are_named():
    torch.save({"x": torch.ones(1)}, "torch.ckpt")
    assert "torch file" in refusal("torch.ckpt")
    np.savez_compressed("deflated.npz", **WEIGHTS)
    assert "compressed" in refusal("deflated.npz")
    np.savez("objects.npz", x=np.array([print]))
    assert "'|O'" in refusal("objects.npz")
    np.savez("swapped.npz", x=np.ones(2, ">f4"))
    assert "'>f4'" in refusal("swapped.npz")
    assert "no tensors" in refusal(save({}))


@pytest.mark.parametrize("length", [0x280, 0xA0A])
def test_a_header_length_that_looks_like_another_format(length):
    encoded = json.dumps({"a": entry()}).ljust(length).encode()
    Path("in").write_bytes(struct.pack("<Q", length) + encoded + b"data")
    assert_same(read("in"), {"a": np.frombuffer(b"data", np.uint8)})

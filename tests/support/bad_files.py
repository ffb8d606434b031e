"""Files that are not what their names say."""

import os
from pathlib import Path

import streamvit
from tests.support.checkpoints import filled, save

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
ONNX = b"\x08\x09\x12\x07pytorch\x1a\x062.13.0\x3a\x0c\x12\x0amain_graph\x42\x02\x10\x11"


def written(content, path="model.safetensors"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def cut(path):
    os.truncate(path, path.stat().st_size - 1)
    return path


def shards_in(format):
    weights = filled(dict.fromkeys("abcd", (10,)))
    report = streamvit.convert(save(weights), "in/", format=format, max_shard_size=40)
    return [Path(name) for name in report.files[:-1]]


def only_text(value):
    return value if isinstance(value, str) else ""

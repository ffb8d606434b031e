"""Each target puts an input in an empty folder, opens it and reads its tensors.

It may succeed or raise `streamvit.Error`. Anything else is a finding.
"""

import io
import re
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

import streamvit
from bench.samples import Stack, timm_vit_shapes
from fuzz import bundles

_LARGEST_READ = 1 << 20
_CENTRAL_CRC = re.compile(rb"(PK\x01\x02.{12}).{4}", re.DOTALL)


def file(data: bytes, folder: Path) -> None:
    (folder / "input").write_bytes(data)
    _read(streamvit.open(folder / "input").values())


def archive(data: bytes, folder: Path) -> None:
    """Read a zip archive as it is, or one made from a bundle of its members."""
    if data.startswith(bundles.MARK):
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as writer:
            for name, content in bundles.unpack(data).items():
                writer.writestr(zipfile.ZipInfo(name), content)
        data = packed.getvalue()
    file(_without_crcs(data), folder)


def files(data: bytes, folder: Path) -> None:
    source = _unpacked(_without_crcs(data), folder / "input")
    if _read(streamvit.open(source).values()) and (source / "config.json").exists():
        streamvit.convert(source, folder / "output", target="hf", threads=1)


def gguf(data: bytes, folder: Path) -> None:
    (folder / "input").write_bytes(data)
    tensors = list(streamvit.stream(folder / "input", dequantize=True))
    if _read(tensors) and any(tensor.name == "token_embd.weight" for tensor in tensors):
        streamvit.convert(folder / "input", folder / "output", dequantize=True, threads=1)


def recipe(data: bytes, folder: Path) -> None:
    """Write a model with the recipe, and read it back."""
    path = folder / "mine.toml"
    path.write_bytes(data)
    if b"[rewrite]" in data:
        there, back, model = {}, {"reverse": True}, tiny_mixture()
    elif b"[families" in data:
        there, back, model = {"target": "mine"}, {"target": "mine"}, tiny_mixture()
    else:
        target = "mine" if b"extends" in data or b"models" in data else "timm"
        there, back = {"target": target, "heads": 2}, {"target": "timm", "heads": 2}
        model = tiny_vit()
    written = list(streamvit.stream(model, recipe=path, **there))
    if _read(written):
        weights = {tensor.name: tensor.numpy() for tensor in written}
        _read(streamvit.stream(weights, recipe=path, **back))


@cache
def tiny_mixture() -> dict[str, np.ndarray]:
    shapes = {"norm": (4,), "router": (2, 4)}
    shapes |= {f"experts.{e}.w{n}": (4, 4) for e in range(2) for n in (1, 2, 3)}
    return {f"layers.0.{name}.weight": np.ones(shape, "f2") for name, shape in shapes.items()}


@cache
def tiny_vit() -> dict[str, np.ndarray]:
    shapes = timm_vit_shapes(Stack(1, 4, 8, 2), image=4, patch=2, classes=3)
    return {name: np.ones(shape, "f2") for name, shape in shapes.items() if "head" not in name}


def _read(tensors: Iterable[streamvit.Tensor]) -> bool:
    """Read the tensors, and return False if some were too large for that."""
    total = 0
    for tensor in tensors:
        total += tensor.nbytes
        if total <= _LARGEST_READ:
            tensor.numpy()
    return total <= _LARGEST_READ


def _without_crcs(data: bytes) -> bytes:
    """Zero an archive's CRCs, which are then not checked, so a changed member is parsed."""
    return _CENTRAL_CRC.sub(rb"\1\0\0\0\0", data)


def _unpacked(bundle: bytes, folder: Path) -> Path:
    for name, content in bundles.unpack(bundle).items():
        # One name may be both a file's and a folder's.
        with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(
                _with_length(content) if name.endswith(".safetensors") else content
            )
    return folder


def _with_length(content: bytes) -> bytes:
    """Put its length before a safetensors header that ends with a null byte instead."""
    header, null, data = content.partition(b"\0")
    if not (header.startswith(b'{"') and null):
        return content
    return len(header).to_bytes(8, "little") + header + data


# The seeds steer each to its own parser.
TARGETS: dict[str, Callable[[bytes, Path], None]] = {
    "pickle": file,
    "zip": archive,
    "orbax": files,
    "recipe": recipe,
    "distributed": files,
    "flax": file,
    "safetensors": files,
    "mindspore": file,
    "gguf": gguf,
}

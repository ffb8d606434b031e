"""Several files as one input, so that the fuzzer can change the length of any of them."""

import re
from collections.abc import Mapping
from pathlib import Path

MARK = b"\n=== "

_NAME = re.compile(rb"(\.?\w[\w.-]{0,60}/){0,5}\.?\w[\w.-]{0,60}")


def pack(files: Mapping[str, bytes]) -> bytes:
    return b"".join(MARK + name.encode() + b"\n" + content for name, content in files.items())


def unpack(bundle: bytes) -> dict[str, bytes]:
    """Split a bundle into its files. Only plain names are kept, which stay inside a folder."""
    files = (piece.partition(b"\n") for piece in bundle.split(MARK))
    return {name.decode(): content for name, _, content in files if _NAME.fullmatch(name)}


def of_folder(folder: Path) -> bytes:
    paths = filter(Path.is_file, sorted(folder.rglob("*")))
    return pack({str(path.relative_to(folder)): path.read_bytes() for path in paths})

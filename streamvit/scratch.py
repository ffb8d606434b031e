"""Reads and writes at an offset, and the nameless files that hold data for a while."""

import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from streamvit.errors import explaining


def read_at(descriptor: int, offset: int, out: memoryview) -> None:
    """Fill `out` from a file, or raise EOFError."""
    while out:
        count = os.preadv(descriptor, [out], offset)
        if count == 0:
            raise EOFError
        out, offset = out[count:], offset + count


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def scratch_file(folder: Path | None) -> IO[bytes]:
    """In `folder`, or the system's own."""
    return tempfile.TemporaryFile(dir=folder)


def using_scratch(folder: Path | None) -> AbstractContextManager[None]:
    return explaining(f"use a scratch file in {folder or tempfile.gettempdir()}")

"""Reads and writes at an offset, and the nameless files that hold data for a while."""

import os
import tempfile
from contextlib import AbstractContextManager
from itertools import repeat
from pathlib import Path
from typing import IO

from streamvit.deferred import Buffer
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


# A tile of a large matrix takes a call for each of its rows. These two keep that loop out of
# Python, where it would cost more than the calls, and have the threads queue for the GIL.
def read_rows(descriptor: int, offsets: range, rows: Buffer) -> None:
    if sum(map(os.preadv, repeat(descriptor), zip(rows), offsets)) < rows.nbytes:
        for offset, row in zip(offsets, rows, strict=True):
            read_at(descriptor, offset, row.data)


def write_rows(descriptor: int, offsets: range, rows: Buffer) -> None:
    if sum(map(os.pwrite, repeat(descriptor), rows, offsets)) < rows.nbytes:
        for offset, row in zip(offsets, rows, strict=True):
            write_at(descriptor, offset, row.data)


def scratch_file(folder: Path | None) -> IO[bytes]:
    """In `folder`, or the system's own."""
    return tempfile.TemporaryFile(dir=folder)


def using_scratch(folder: Path | None) -> AbstractContextManager[None]:
    return explaining(f"use a scratch file in {folder or tempfile.gettempdir()}")

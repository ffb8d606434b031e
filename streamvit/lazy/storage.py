"""Bytes in files, as plain data. A file is open only while it is being read."""

import os
import stat
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from streamvit.errors import Error, explaining
from streamvit.lazy.buffers import Buffer, Read


@dataclass(frozen=True, slots=True)
class File:
    """A source file, as it was when its header was read."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> Self:
        with explaining(f"read {path}"):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"{path} is not a regular file. Save the checkpoint to a file first.")
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with explaining(f"read {self}"), self.path.open("rb") as stream:
            yield stream
            # Checked last, so that it vouches for all that was read.
            status = os.fstat(stream.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise self.changed()

    def changed(self) -> Error:
        return Error(f"{self} changed while it was being read. Run again once it is complete.")

    def truncated(self, needed: int) -> Error:
        return Error(
            f"{self} is truncated: it should have at least {needed:,} bytes, and has "
            f"{self.size:,}. Copy or download it again."
        )

    def damaged(self, fault: str) -> Error:
        return Error(f"{self} is damaged: {fault}. Copy or download it again.")


@dataclass(frozen=True, slots=True)
class Extents:
    """One sequence of bytes that lies in a file in several pieces."""

    offsets: tuple[int, ...]
    ends: tuple[int, ...]  # Where each piece ends in the sequence.

    @classmethod
    def of(cls, pieces: Iterable[tuple[int, int]]) -> Self:
        """From each piece's offset in the file, and its length."""
        offsets, lengths = zip(*pieces, strict=True)
        return cls(offsets, tuple(accumulate(lengths)))

    @property
    def size(self) -> int:
        return self.ends[-1]

    def locate(self, start: int, length: int) -> Iterator[tuple[int, slice]]:
        """For a stretch of the sequence: each file offset, and the part that lies there."""
        piece = bisect_right(self.ends, start)
        done = 0
        while done < length:
            within = start + done - (self.ends[piece - 1] if piece else 0)
            reached = min(length, self.ends[piece] - start)
            yield self.offsets[piece] + within, slice(done, reached)
            done = reached
            piece += 1


@dataclass(frozen=True, slots=True)
class FileBytes:
    """The source of a stored array."""

    file: File
    extents: Extents

    @classmethod
    def at(cls, file: File, offset: int, length: int) -> Self:
        return cls(file, Extents((offset,), (length,)))

    @contextmanager
    def reader(self, scratch: Buffer) -> Iterator[Read]:
        # pread is as fast as a mapping, and a file that shrinks gives an error instead of SIGBUS.
        def read(start: int, out: Buffer) -> None:
            raw = out.view(np.uint8).data
            for offset, part in self.extents.locate(start * out.itemsize, len(raw)):
                rest = raw[part]
                while rest:
                    count = os.preadv(stream.fileno(), [rest], offset)
                    if count == 0:
                        raise self.file.changed()
                    rest, offset = rest[count:], offset + count

        with self.file.open() as stream:
            yield read


@dataclass(frozen=True, slots=True)
class Checksum:
    """A CRC-32 that a source file records for some of its bytes."""

    data: FileBytes
    expected: int
    covers: str

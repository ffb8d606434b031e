"""What a read may use: one buffer, which therefore bounds its memory, and one open stream."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from streamvit.io.remote.fetcher import Fetcher
from streamvit.io.system import read_at, scratch_file, using_scratch

Buffer = NDArray[Any]
# Fills a flat, contiguous buffer with a source's elements, from the given one on.
Read = Callable[[int, Buffer], None]

_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Workspace:
    memory: Buffer
    decoder: "Decoder"
    fetcher: Fetcher | None = None

    def carve(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Buffer, "Workspace"]:
        """Take an array from the front of the memory, and return the remaining workspace too."""
        size = prod(shape) * dtype.itemsize
        rest = Workspace(self.memory[size + -size % _ALIGNMENT :], self.decoder, self.fetcher)
        return self.memory[:size].view(dtype).reshape(shape), rest


class RowRead(ABC):
    """A `Read` with a quicker way for many rows."""

    @abstractmethod
    def rows(self, starts: range, out: Buffer) -> bool:
        """Fill each row of `out` from its start, or return False."""


class Storage(Protocol):
    """A flat sequence of elements, which an array is a view of."""

    def reader(self, workspace: Workspace) -> AbstractContextManager[Read]: ...

    def storages(self) -> Iterator["Storage"]:
        """Yield the storages that hold or decode its bytes, which may be this one alone."""


def allocate(size: int) -> Buffer:
    return np.empty(size, np.uint8)


def bytes_of(buffer: Buffer) -> memoryview:
    return buffer.reshape(-1).view(np.uint8).data


class Forward(Protocol):
    @property
    def size(self) -> int: ...

    def pieces(self, fetcher: Fetcher | None) -> Generator[bytes, None, None]:
        """Yield exactly `size` bytes, or raise. The last checks come after the last piece."""


class _Cursor:
    def __init__(self, stream: Forward, fetcher: Fetcher | None) -> None:
        self.stream = stream
        self.position = 0
        self.pieces = stream.pieces(fetcher)
        self._piece = memoryview(b"")

    def read(self, start: int, out: memoryview) -> None:
        stop = start + len(out)
        while self.position < stop:
            self._piece = self._piece or memoryview(next(self.pieces))
            skipping = self.position < start
            count = min(len(self._piece), (start if skipping else stop) - self.position)
            if not skipping:
                out[self.position - start :][:count] = self._piece[:count]
            self._piece = self._piece[count:]
            self.position += count
        if stop == self.stream.size:
            next(self.pieces, None)


class Decoder:
    """Reads at any offset from streams that only go forwards, for one thread at a time.

    While the reads follow a stream's order, it is decoded straight into them. A stream that is
    left and then wanted again, as in a transpose, is decoded once more, whole, into a scratch
    file. That goes in `folder`, or the system's own.
    """

    def __init__(self, folder: Path | None = None, fetcher: Fetcher | None = None) -> None:
        self._folder = folder
        self._fetcher = fetcher
        self._cursor: _Cursor | None = None
        self._visited: set[Forward] = set()
        self._spilled: dict[Forward, int] = {}
        self._scratch: IO[bytes] | None = None

    def close(self) -> None:
        self._close_cursor()
        self.forget()

    def forget(self) -> None:
        """Free the scratch file, between one tensor and the next."""
        self._visited.clear()
        self._spilled.clear()
        if self._scratch:
            self._scratch.close()
            self._scratch = None

    def read(self, stream: Forward, start: int, out: memoryview) -> None:
        cursor = self._cursor
        if cursor and cursor.stream is stream and cursor.position <= start:
            cursor.read(start, out)
        elif stream not in self._visited:
            self._close_cursor()
            self._cursor = _Cursor(stream, self._fetcher)
            self._cursor.read(start, out)
        else:
            with using_scratch(self._folder):
                self._read_spilled(stream, start, out)
        self._visited.add(stream)

    def _read_spilled(self, stream: Forward, start: int, out: memoryview) -> None:
        scratch = self._scratch = self._scratch or scratch_file(self._folder)
        if stream not in self._spilled:
            self._close_cursor()
            offset = scratch.seek(0, os.SEEK_END)
            scratch.writelines(stream.pieces(self._fetcher))
            scratch.flush()
            self._spilled[stream] = offset
        read_at(scratch.fileno(), self._spilled[stream] + start, out)

    def _close_cursor(self) -> None:
        if self._cursor:
            self._cursor.pieces.close()
            self._cursor = None

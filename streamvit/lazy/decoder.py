"""Reads at any offset from streams that only go forwards.

One stream is open at a time. While the reads follow its order, it is decoded straight into them.
A stream that is left and then wanted again, as in a transpose, is decoded once more, whole, into
a scratch file.
"""

import os
from collections.abc import Generator
from pathlib import Path
from typing import IO, Protocol, Self

from streamvit.remote.fetcher import Fetcher
from streamvit.scratch import read_at, scratch_file, using_scratch


class Forward(Protocol):
    @property
    def size(self) -> int: ...

    def pieces(self, fetcher: Fetcher | None) -> Generator[bytes, None, None]:
        """Exactly `size` bytes, or an error. Its last checks come after the last piece."""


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
    """For one thread at a time. The scratch file goes in `folder`, or the system's own."""

    def __init__(self, folder: Path | None = None, fetcher: Fetcher | None = None) -> None:
        self._folder = folder
        self._fetcher = fetcher
        self._cursor: _Cursor | None = None
        self._visited: set[Forward] = set()
        self._spilled: dict[Forward, int] = {}
        self._scratch: IO[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
        scratch = self._scratch or scratch_file(self._folder)
        self._scratch = scratch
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

"""Bytes in files, as plain data."""

import errno
import io
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, BinaryIO, Self

from zlib_ng import zlib_ng

from streamvit.deferred import Buffer, np
from streamvit.lazy.files import Descriptor, File, ReadAt
from streamvit.lazy.workspace import Read, RowRead, Source, Workspace, bytes_of
from streamvit.remote.fetcher import Fetcher
from streamvit.remote.paths import HEADER_READ, RemotePath
from streamvit.scratch import read_rows
from streamvit.sizes import KIB

_CHECKED_AT_ONCE = 256 * KIB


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

    def locate_rows(self, starts: range, length: int) -> range | None:
        """The file offsets of evenly spaced rows, if they all lie in one piece."""
        span = starts[-1] + length - starts[0]
        offset, part = next(self.locate(starts[0], span))
        return range(offset, offset + span, starts.step) if part.stop == span else None


@dataclass(frozen=True, slots=True)
class Checksum:
    """A CRC-32 that a file records for a stretch of its bytes."""

    file: File
    offset: int
    size: int
    expected: int
    covers: str

    def verify(
        self, give_up: Callable[[], bool] = lambda: False, fetcher: Fetcher | None = None
    ) -> None:
        """A fetcher knows the CRCs of what it has read, so give it one after the reads."""
        crc = 0
        if fetcher and isinstance(self.file.path, RemotePath):
            crc = fetcher.crc(self.file.path, range(self.offset, self.offset + self.size))
        else:
            with FileBytes.at(self.file, self.offset, self.size).stream() as stream:
                while piece := stream.read(_CHECKED_AT_ONCE):
                    if give_up():
                        return
                    crc = zlib_ng.crc32(piece, crc)
        if crc != self.expected:
            raise self.file.damaged(f"the checksum of {self.covers} does not match")


@dataclass(frozen=True, slots=True)
class FileBytes:
    file: File
    extents: Extents
    checksum: Checksum | None = None  # One that covers these bytes, and perhaps more.

    @classmethod
    def at(cls, file: File, offset: int, size: int, checksum: Checksum | None = None) -> Self:
        return cls(file, Extents((offset,), (size,)), checksum)

    @classmethod
    def whole(cls, file: File) -> Self:
        return cls.at(file, 0, file.size)

    @property
    def size(self) -> int:
        return self.extents.size

    @property
    def offset(self) -> int:
        """Only for bytes that lie in one piece, as is `part`."""
        [offset] = self.extents.offsets
        return offset

    def part(self, start: int, size: int) -> Self:
        is_the_tail = self.offset + self.size == self.file.size
        if is_the_tail and start + size > self.size:
            raise self.file.truncated(self.offset + start + size)
        _check_part(self, start, size)
        return self.at(self.file, self.offset + start, size, self.checksum)

    def after(self, count: int) -> Self:
        return self.part(count, self.size - count)

    def verify(self) -> None:
        if self.checksum:
            self.checksum.verify()

    def sources(self) -> Iterator[Source]:
        yield self

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        with self.file.open(workspace.fetcher) as read:
            yield _FileRead(self, read)

    @contextmanager
    def stream(self, fetcher: Fetcher | None = None) -> Iterator[BinaryIO]:
        buffer = HEADER_READ if self.file.is_remote else io.DEFAULT_BUFFER_SIZE
        with self.file.open(fetcher) as read:
            yield io.BufferedReader(_Stream(partial(self._read, read), self.size), buffer)

    def _read(self, read: ReadAt, start: int, out: memoryview) -> None:
        for offset, part in self.extents.locate(start, len(out)):
            read(offset, out[part])


@dataclass(frozen=True, slots=True)
class _FileRead(RowRead):
    data: FileBytes
    read: ReadAt

    def __call__(self, start: int, out: Buffer) -> None:
        self.data._read(self.read, start * out.itemsize, bytes_of(out))

    def rows(self, starts: range, out: Buffer) -> bool:
        size, rows = out.itemsize, out.view(np.uint8)
        first, last, step = starts.start * size, starts.stop * size, starts.step * size
        offsets = self.data.extents.locate_rows(range(first, last, step), rows.shape[1])
        if offsets and isinstance(self.read, Descriptor):
            read_rows(self.read.number, offsets, rows)
            return True
        return False


@dataclass(frozen=True, slots=True)
class HeldBytes:
    """A few bytes that came with a file's header."""

    file: File
    content: bytes

    @property
    def size(self) -> int:
        return len(self.content)

    def part(self, start: int, size: int) -> "HeldBytes":
        _check_part(self, start, size)
        return HeldBytes(self.file, self.content[start : start + size])

    def sources(self) -> Iterator[Source]:
        yield self

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            bytes_of(out)[:] = self.content[start * out.itemsize :][: out.nbytes]

        yield read

    def stream(self, fetcher: Fetcher | None = None) -> BinaryIO:
        return io.BytesIO(self.content)


Seekable = FileBytes | HeldBytes


def checksums_of(sources: Iterable[Source]) -> list[Checksum]:
    """Each once, although many tensors may be views of the bytes that it covers."""
    found = (source.checksum for source in sources if isinstance(source, FileBytes))
    return list(dict.fromkeys(filter(None, found)))


def files_of(sources: Iterable[Source]) -> list[File]:
    return list(dict.fromkeys(each.file for each in sources if isinstance(each, Seekable)))


def are_remote(sources: Iterable[Source]) -> bool:
    return any(isinstance(each, FileBytes) and each.file.is_remote for each in sources)


def _check_part(data: Seekable, start: int, size: int) -> None:
    if not 0 <= start <= start + size <= data.size:
        raise data.file.damaged("one of its parts lies outside the bytes that should hold it")


class _Stream(io.RawIOBase):
    """A seekable file over any way of reading, for parsers that want one."""

    def __init__(self, read: ReadAt, size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "a seek before its start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(self._size - self._position, 0)]
        self._read(self._position, out)
        self._position += len(out)
        return len(out)

"""A source file, here or on a server, and stretches of its bytes. All of it is plain data.

A file is open only while it is being read. Bytes that pass unchanged are mapped, a window at a
time. Bytes that our own code looks at are read with pread, which is as fast there: a mapped page
of a file that has shrunk would kill the process with SIGBUS.
"""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, BinaryIO, Self

import numpy as np
from zlib_ng import zlib_ng

from streamvit.errors import DamagedError, Error, UsageError, changed_error, explaining
from streamvit.io.extents import Extents
from streamvit.io.remote.fetcher import Fetcher
from streamvit.io.remote.paths import HEADER_READ, Location, RemotePath
from streamvit.io.system import is_cached, map_window, read_ahead, read_at, read_rows
from streamvit.io.workspace import Buffer, Read, RowRead, Storage, Workspace, bytes_of
from streamvit.sizes import KIB, MIB

ReadAt = Callable[[int, memoryview], None]  # Fills a buffer from an offset.

_CHECKED_AT_ONCE = 256 * KIB
_opened: ContextVar[dict[Location, "File"] | None] = ContextVar("opened", default=None)


@dataclass(frozen=True, slots=True)
class Descriptor:
    """The `ReadAt` of a local file."""

    number: int

    def __call__(self, offset: int, out: memoryview) -> None:
        # A long read is one of a series. The next is another thread's, and this is the one after.
        if len(out) > MIB:
            read_ahead(self.number, offset + 2 * len(out), len(out))
        read_at(self.number, offset, out)


@dataclass(frozen=True, slots=True)
class _Status:
    """What shows that a file was written, even if its time of modification was put back."""

    changed: int
    inode: int
    attributes: tuple[int, ...]

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        attributes = (status.st_nlink, status.st_mode, status.st_uid, status.st_gid)
        return cls(status.st_ctime_ns, status.st_ino, attributes)

    def explains(self, later: os.stat_result) -> bool:
        """Tell whether a new link, mode or owner moved the time of change, and so no write."""
        now = self.of(later)
        return now.inode == self.inode and now.attributes != self.attributes


@dataclass(frozen=True, slots=True)
class File:
    """A source file, as it was when its header was read."""

    path: Location
    size: int
    modified: int
    status: _Status | None = field(default=None, compare=False)  # Of a local one.

    @classmethod
    def at(cls, path: Location) -> Self:
        if isinstance(path, RemotePath):
            file = cls(path, path.version().size, 0)
        else:
            with explaining(f"read {path}"):
                status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                remedy = "Save the checkpoint to a file first."
                raise UsageError(f"{path} is not a regular file. {remedy}")
            file = cls(path.absolute(), status.st_size, status.st_mtime_ns, _Status.of(status))
        if (opened := _opened.get()) is not None:
            opened.setdefault(file.path, file)
        return file

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, RemotePath)

    @contextmanager
    def open(self, fetcher: Fetcher | None = None) -> Iterator[ReadAt]:
        """Open it for reading. Without a fetcher, a remote file's reads count as its header."""
        if isinstance(self.path, RemotePath):
            yield partial(fetcher.read, self.path) if fetcher else self.path.read_header
            return
        with explaining(f"read {self}"), self.path.open("rb", buffering=0) as stream:
            try:
                yield Descriptor(stream.fileno())
            except EOFError:
                raise changed_error(self) from None
            # Checked last, so that it vouches for all that was read.
            self._check(os.fstat(stream.fileno()))

    def _check(self, status: os.stat_result) -> None:
        assert self.status
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise changed_error(self)
        if status.st_ctime_ns != self.status.changed and not self.status.explains(status):
            raise changed_error(self)

    def window(self, span: range) -> memoryview | None:
        """Map these bytes, which only the kernel may touch. None where they must be read."""
        with self.open() as read:
            # The kernel reads ahead of a long pread, and not of a window.
            if isinstance(read, Descriptor) and is_cached(read.number, span[-1]):
                return map_window(read.number, span)
            return None

    def expect_headers(self, offsets: Iterable[int]) -> None:
        """Fetch a remote file's headers at these rising offsets, to spare a round trip each."""
        if isinstance(self.path, RemotePath):
            spans = (range(each, min(each + HEADER_READ, self.size)) for each in offsets)
            self.path.fetch_headers(spans)

    def stamp(self) -> str:
        """Make a text that differs after any write, even one that puts the file's time back."""
        if isinstance(self.path, RemotePath):
            return self.path.stamp()
        with explaining(f"read {self}"):
            self._check(self.path.stat())
            assert self.status
            return f"{self.path.resolve()} {self.size} {self.modified} {self.status.changed}"

    def check_unchanged(self) -> None:
        """Look at it again, or ask its server again, and refuse it if it has changed."""
        if isinstance(self.path, RemotePath):
            self.path.confirm()
        else:
            self.stamp()

    def truncated(self, needed: int) -> Error:
        return DamagedError(
            f"{self} is truncated: it should have at least {needed:,} bytes, and has "
            f"{self.size:,}. Copy or download it again."
        )

    def damaged(self, fault: str) -> Error:
        return DamagedError(f"{self} is damaged: {fault}. Copy or download it again.")


@contextmanager
def watching() -> Iterator[Mapping[Location, File]]:
    """Collect each file that this thread opens within the block, as it was the first time."""
    opened: dict[Location, File] = {}
    token = _opened.set(opened)
    try:
        yield opened
    finally:
        _opened.reset(token)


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
        """Refuse bytes that do not match. A fetcher knows the CRCs of what it has read."""
        if self.compute(give_up, fetcher) not in (None, self.expected):
            raise self.file.damaged(f"the checksum of {self.covers} does not match")

    def compute(self, give_up: Callable[[], bool], fetcher: Fetcher | None) -> int | None:
        if fetcher and isinstance(self.file.path, RemotePath):
            return fetcher.crc(self.file.path, range(self.offset, self.offset + self.size))
        crc = 0
        with FileBytes(self.file, self.offset, self.size).stream() as stream:
            while piece := stream.read(_CHECKED_AT_ONCE):
                if give_up():
                    return None
                crc = zlib_ng.crc32(piece, crc)
        return crc


@dataclass(frozen=True, slots=True)
class FileBytes:
    file: File
    place: int | Extents  # Their offset, unless they lie in pieces. A model may have 100,000.
    size: int
    checksum: Checksum | None = None  # One that covers these bytes, and perhaps more.

    @classmethod
    def in_pieces(cls, file: File, extents: Extents, checksum: Checksum | None = None) -> Self:
        place = extents if len(extents.offsets) > 1 else extents.offsets[0]
        return cls(file, place, extents.size, checksum)

    @classmethod
    def whole(cls, file: File) -> Self:
        return cls(file, 0, file.size)

    @property
    def extents(self) -> Extents:
        return Extents.at(self.place, self.size)

    @property
    def offset(self) -> int:
        """Where they start in the file. Like `section`, it is for bytes in one piece."""
        [offset] = self.extents.offsets
        return offset

    def section(self, start: int, size: int) -> "FileBytes":
        is_the_tail = self.offset + self.size == self.file.size
        if is_the_tail and start + size > self.size:
            raise self.file.truncated(self.offset + start + size)
        _check_section(self, start, size)
        return FileBytes(self.file, self.offset + start, size, self.checksum)

    def after(self, count: int) -> "FileBytes":
        return self.section(count, self.size - count)

    def storages(self) -> Iterator[Storage]:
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
        for offset, piece in self.extents.locate(start, len(out)):
            read(offset, out[piece])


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

    def section(self, start: int, size: int) -> "HeldBytes":
        _check_section(self, start, size)
        return HeldBytes(self.file, self.content[start : start + size])

    def storages(self) -> Iterator[Storage]:
        yield self

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            bytes_of(out)[:] = self.content[start * out.itemsize :][: out.nbytes]

        yield read

    def stream(self, fetcher: Fetcher | None = None) -> BinaryIO:
        return io.BytesIO(self.content)


Seekable = FileBytes | HeldBytes


def checksums_of(storages: Iterable[Storage]) -> list[Checksum]:
    """List the checksums that cover these storages, each once however many views it has."""
    found = (storage.checksum for storage in storages if isinstance(storage, FileBytes))
    return list(dict.fromkeys(filter(None, found)))


def files_of(storages: Iterable[Storage]) -> list[File]:
    files = (each.file for each in storages if isinstance(each, Seekable))
    # A path is slow to hash, and the tensors of one file mostly come in a row.
    return list(dict.fromkeys(next(same) for _, same in groupby(files, id)))


def are_remote(storages: Iterable[Storage]) -> bool:
    return any(isinstance(each, FileBytes) and each.file.is_remote for each in storages)


def _check_section(data: Seekable, start: int, size: int) -> None:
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

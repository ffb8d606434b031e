"""A source file, here or on a server. It is open only while it is being read."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from streamvit.errors import DamagedError, Error, explaining
from streamvit.remote.fetcher import Fetcher
from streamvit.remote.paths import HEADER_READ, Location, RemotePath
from streamvit.scratch import read_at

ReadAt = Callable[[int, memoryview], None]  # Fills a buffer from an offset.


@dataclass(frozen=True, slots=True)
class Descriptor:
    """The `ReadAt` of a local file."""

    number: int

    def __call__(self, offset: int, out: memoryview) -> None:
        read_at(self.number, offset, out)


@dataclass(frozen=True, slots=True)
class File:
    """A source file, as it was when its header was read."""

    path: Location
    size: int
    modified: int

    @classmethod
    def at(cls, path: Location) -> Self:
        if isinstance(path, RemotePath):
            return cls(path, path.version().size, 0)
        with explaining(f"read {path}"):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"{path} is not a regular file. Save the checkpoint to a file first.")
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, RemotePath)

    @contextmanager
    def open(self, fetcher: Fetcher | None = None) -> Iterator[ReadAt]:
        """Without a fetcher, what is read of a remote file counts as its header."""
        if isinstance(self.path, RemotePath):
            yield partial(fetcher.read, self.path) if fetcher else self.path.read_header
            return
        # pread is as fast as a mapping, and a file that shrinks gives an error instead of SIGBUS.
        with explaining(f"read {self}"), self.path.open("rb", buffering=0) as stream:
            try:
                yield Descriptor(stream.fileno())
            except EOFError:
                raise self.changed() from None
            # Checked last, so that it vouches for all that was read.
            status = os.fstat(stream.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise self.changed()

    def expect_headers(self, offsets: Iterable[int]) -> None:
        """A hint, in rising order, that spares a remote file a round trip for each."""
        if isinstance(self.path, RemotePath):
            self.path.keep(range(each, min(each + HEADER_READ, self.size)) for each in offsets)

    def stamp(self) -> str:
        """Differs after any write, even one that puts the time of modification back."""
        if isinstance(self.path, RemotePath):
            # Each answer is held to this tag. Without one, no later run can trust this one's work.
            return f"{self} {self.size} {self.path.version().tag or self.path.site.nonce}"
        with explaining(f"read {self}"):
            status = self.path.stat()
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise self.changed()
            return f"{self.path.resolve()} {self.size} {self.modified} {status.st_ctime_ns}"

    def changed(self) -> Error:
        return Error(f"{self} changed while it was being read. Run again once it is complete.")

    def truncated(self, needed: int) -> Error:
        return DamagedError(
            f"{self} is truncated: it should have at least {needed:,} bytes, and has "
            f"{self.size:,}. Copy or download it again."
        )

    def damaged(self, fault: str) -> Error:
        return DamagedError(f"{self} is damaged: {fault}. Copy or download it again.")

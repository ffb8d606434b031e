"""Bytes that a codec gives, forwards only."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO, Self

from zlib_ng import zlib_ng

from streamvit.lazy.files import File
from streamvit.lazy.storage import Seekable
from streamvit.lazy.workspace import Read, Source, Workspace, bytes_of
from streamvit.remote.fetcher import Fetcher

# Decodes a stream into small pieces. It raises ValueError for bytes that it cannot decode.
Decode = Callable[[BinaryIO], Iterator[bytes]]


# Compared by identity, which is how the decoder knows a stream again.
@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    encoded: Seekable
    decode: Decode
    memory: int  # What decoding takes, whatever the size of the slabs.
    name: str
    total: int
    crc: int | None = None
    skipped: int = 0

    @property
    def file(self) -> File:
        return self.encoded.file

    @property
    def size(self) -> int:
        return self.total - self.skipped

    def after(self, count: int) -> Self:
        return replace(self, skipped=self.skipped + count)

    def sources(self) -> Iterator[Source]:
        yield self
        yield self.encoded

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        yield lambda start, out: workspace.decoder.read(self, start * out.itemsize, bytes_of(out))

    def pieces(self, fetcher: Fetcher | None = None) -> Generator[bytes, None, None]:
        position = crc = 0
        try:
            with self.encoded.stream(fetcher) as stream:
                for piece in self.decode(stream):
                    wanted = piece[max(self.skipped - position, 0) :]
                    position += len(piece)
                    crc = zlib_ng.crc32(piece, crc)
                    if position > self.total:
                        break
                    if wanted:
                        yield wanted
        except ValueError as error:
            raise self.file.damaged(f"{self.name!r} cannot be decoded ({error})") from None
        if position != self.total:
            raise self.file.damaged(f"{self.name!r} does not decode to {self.total:,} bytes")
        if self.crc not in (None, crc):
            raise self.file.damaged(f"the checksum of {self.name!r} does not match")


Blob = Seekable | Encoded


def encodings_of(sources: Iterable[Source]) -> Iterator[Encoded]:
    return (source for source in sources if isinstance(source, Encoded))

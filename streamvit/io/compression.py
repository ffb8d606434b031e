"""Compressed bytes, which can be read only forwards, and the codecs that stream them."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import BinaryIO, Self

from zlib_ng import zlib_ng

from streamvit.io import limits
from streamvit.io.files import File, Seekable
from streamvit.io.remote.fetcher import Fetcher
from streamvit.io.workspace import Read, Storage, Workspace, bytes_of
from streamvit.sizes import GIB, KIB, MIB

_PIECE = 128 * KIB
_FIRST_READS = (384, 2 * KIB)  # A member's header may be all that is wanted.
_BUFFERS = 1 * MIB
_MOST_DEFLATE_RATIO = 1032
_MOST_ZSTD_RATIO = 128 * KIB // 4  # A block of one repeated byte.
_MOST_ZSTD_WINDOW = 2 * GIB
_LONGEST_ZSTD_HEADER = 18

RAW_DEFLATE = -zlib_ng.MAX_WBITS
GZIP_OR_ZLIB = 32 + zlib_ng.MAX_WBITS

# Decodes a stream into small pieces. It raises ValueError for bytes that it cannot decode.
Decode = Callable[[BinaryIO], Iterator[bytes]]


# Compared by identity, which is how the decoder knows a stream again.
@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    encoded: Seekable
    decode: Decode = field(metadata={"digested": False})  # The file decides which it is.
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

    def storages(self) -> Iterator[Storage]:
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


def encodings_of(storages: Iterable[Storage]) -> Iterator[Encoded]:
    return (each for each in storages if isinstance(each, Encoded))


def deflated(data: Seekable, name: str, size: int, framing: int, crc: int | None = None) -> Encoded:
    _check_ratio(data, name, size, _MOST_DEFLATE_RATIO)
    return Encoded(data, partial(_inflate, framing), _BUFFERS, name, size, crc)


def _inflate(framing: int, stream: BinaryIO) -> Iterator[bytes]:
    inflater = zlib_ng.decompressobj(framing)
    sizes = chain(_FIRST_READS, repeat(_PIECE))
    try:
        while not inflater.eof:
            deflated = inflater.unconsumed_tail or stream.read(next(sizes))
            piece = inflater.decompress(deflated, _PIECE)
            if not (deflated or piece):
                raise ValueError("it ends too soon")
            yield piece
    except zlib_ng.error as error:  # type: ignore[misc]  # Its stub calls this an instance.
        raise ValueError(error) from None


def zstd(data: Seekable, name: str, size: int) -> Encoded:
    import zstandard

    _check_ratio(data, name, size, _MOST_ZSTD_RATIO)
    try:
        with data.stream() as stream:
            window = zstandard.get_frame_parameters(stream.read(_LONGEST_ZSTD_HEADER)).window_size
    except zstandard.ZstdError:
        raise data.file.damaged(f"{name!r} is not zstd data") from None
    limits.check_limit(data.file, f"bytes of zstd window in {name!r}", window, _MOST_ZSTD_WINDOW)
    return Encoded(data, partial(_unzstd, window), min(window, size) + _BUFFERS, name, size)


def _unzstd(window: int, stream: BinaryIO) -> Iterator[bytes]:
    import zstandard

    try:
        decompressor = zstandard.ZstdDecompressor(max_window_size=max(window, 1 * KIB))
        yield from decompressor.read_to_iter(stream, read_size=_PIECE, write_size=_PIECE)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


def latin1_text(data: Seekable, name: str, size: int) -> Encoded:
    """Decode bytes that pickle's protocol 2 has stored as a character each, in UTF-8."""
    _check_ratio(data, name, size, 1)
    return Encoded(data, _characters_as_bytes, _BUFFERS, name, size)


def _characters_as_bytes(stream: BinaryIO) -> Iterator[bytes]:
    while piece := stream.read(_PIECE):
        if piece[-1] >= 0xC0:  # The first of a character's two bytes.
            piece += stream.read(1)
        yield piece.decode().encode("latin-1")


def _check_ratio(data: Seekable, name: str, size: int, most: int) -> None:
    if size > data.size * most:
        raise data.file.damaged(f"{name!r} cannot hold {size:,} bytes in {data.size:,}")

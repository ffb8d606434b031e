"""The codecs that decode as a stream, in little memory."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from typing import BinaryIO

from zlib_ng import zlib_ng

from streamvit.formats import headers
from streamvit.lazy.encoded import Encoded
from streamvit.lazy.storage import Seekable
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
        window = zstandard.get_frame_parameters(
            headers.head(data, _LONGEST_ZSTD_HEADER)
        ).window_size
    except zstandard.ZstdError:
        raise data.file.damaged(f"{name!r} is not zstd data") from None
    headers.check_limit(data.file, f"bytes of zstd window in {name!r}", window, _MOST_ZSTD_WINDOW)
    return Encoded(data, partial(_unzstd, window), min(window, size) + _BUFFERS, name, size)


def _unzstd(window: int, stream: BinaryIO) -> Iterator[bytes]:
    import zstandard

    try:
        decompressor = zstandard.ZstdDecompressor(max_window_size=max(window, 1 * KIB))
        yield from decompressor.read_to_iter(stream, read_size=_PIECE, write_size=_PIECE)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


def latin1_text(data: Seekable, name: str, size: int) -> Encoded:
    """Pickle's protocol 2 has no bytes: it stores each as a character, in UTF-8."""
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

"""The small things that are read whole, such as headers, whether they are compressed or not."""

from contextlib import closing

from streamvit.io import limits
from streamvit.io.compression import Blob, Encoded


def head(data: Blob, count: int) -> bytes:
    """The first `count` bytes, or all where there are fewer."""
    if not isinstance(data, Encoded):
        with data.stream() as stream:
            return stream.read(min(count, data.size))
    collected = bytearray()
    with closing(data.pieces()) as pieces:
        while len(collected) <= count and (piece := next(pieces, None)):
            collected += piece
    return bytes(collected[:count])


def load(data: Blob) -> bytes:
    limits.check_limit(data.file, "bytes of header", data.size, limits.MOST_HEADER_BYTES)
    return head(data, data.size)

"""The small things that are read whole, such as headers, and the one way from bytes to text."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from io import TextIOWrapper
from typing import TextIO

from streamvit.errors import DamagedError
from streamvit.io import limits
from streamvit.io.compression import Blob, Encoded
from streamvit.io.files import FileBytes, Seekable
from streamvit.io.remote.paths import HEADER_READ, RemotePath
from streamvit.sizes import MIB


def head(data: Blob, count: int) -> bytes:
    """Read the first `count` bytes, or all where there are fewer."""
    if not isinstance(data, Encoded):
        with data.stream() as stream:
            return stream.read(min(count, data.size))
    collected = bytearray()
    with closing(data.pieces()) as pieces:
        while len(collected) <= count and (piece := next(pieces, None)):
            collected += piece
    return bytes(collected[:count])


def load(data: Blob) -> bytes:
    check_size(data)
    return head(data, data.size)


@contextmanager
def as_text(data: Seekable) -> Iterator[TextIO]:
    """Open bytes as text, in the encodings that the json module takes and with any line ends.

    Those include what Windows saves: UTF-8 with a byte order mark, and UTF-16.
    """
    check_size(data)
    with data.stream() as stream:
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        try:
            yield TextIOWrapper(stream, encoding)
        except UnicodeError:
            raise DamagedError(
                f"{data.file} is not in UTF-8. Save it in that encoding if it was edited, or else "
                "copy or download it again."
            ) from None


def read_text(data: Seekable) -> str:
    with as_text(data) as text:
        return text.read(data.size + 1)  # With no size, it would read a few KiB at a time.


def expect(data: Seekable) -> None:
    """Fetch a remote document at once, and not with a round trip for each piece that is read."""
    check_size(data)
    path = data.file.path
    if isinstance(data, FileBytes) and isinstance(path, RemotePath) and data.size > HEADER_READ:
        span = range(data.offset, data.offset + data.size)
        path.fetch_headers(span[at : at + MIB] for at in range(0, data.size, MIB))


def check_size(data: Blob) -> None:
    limits.check_limit(data.file, "bytes of header", data.size, limits.MOST_HEADER_BYTES)

"""MessagePack, by offsets. The library would load every array's bytes into memory."""

import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

from streamvit.formats.common import headers
from streamvit.io import limits
from streamvit.io.files import Seekable

TRUE = b"\xc3"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# The codes that a length follows, with that length's type.
_SIZED = {
    **{0xC4 + step: ("binary", length) for step, length in enumerate("BHI")},
    **{0xC7 + step: ("extension", length) for step, length in enumerate("BHI")},
    **{0xD9 + step: ("text", length) for step, length in enumerate("BHI")},
    **{0xDC + step: ("list", length) for step, length in enumerate("HI")},
    **{0xDE + step: ("map", length) for step, length in enumerate("HI")},
}
# The codes that include their length.
_SHORT = {
    **{0x80 + length: ("map", length) for length in range(16)},
    **{0x90 + length: ("list", length) for length in range(16)},
    **{0xA0 + length: ("text", length) for length in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
}


@dataclass(frozen=True, slots=True)
class Extension:
    kind: int
    data: Seekable


def load(data: Seekable) -> Any:
    """The one value that `data` holds. Binaries and long texts come as their place in the file."""
    with data.stream() as stream:
        value = _Parser(data, stream).value(depth=0)
        if stream.tell() < data.size:
            raise data.file.damaged(f"{data.size - stream.tell():,} bytes follow its last value")
        return value


class _Parser:
    def __init__(self, data: Seekable, stream: BinaryIO) -> None:
        self._data = data
        self._file = data.file
        self._stream = stream
        self._values = limits.Tally(data.file, "values", limits.MOST_ENTRIES_IN_ALL)

    def value(self, depth: int) -> Any:
        self._values.add(1)
        limits.check_depth(self._file, depth)
        code = self._number("B")
        if code < 0x80 or code >= 0xE0:
            return code if code < 0x80 else code - 0x100
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _NUMBERS:
            return self._number(_NUMBERS[code])
        if code in _SHORT:
            return self._sized(*_SHORT[code], depth)
        if code in _SIZED:
            kind, length = _SIZED[code]
            return self._sized(kind, self._number(length), depth)
        raise self._file.damaged(f"it is not valid MessagePack near byte {self._stream.tell():,}")

    def _sized(self, kind: str, length: int, depth: int) -> Any:
        match kind:
            case "map":
                return self._map(length, depth + 1)
            case "list":
                return [self.value(depth + 1) for _ in range(length)]
            case "extension":
                return Extension(self._number("b"), headers.skip(self._data, self._stream, length))
            case "text" if length <= limits.MOST_NAME_BYTES:
                raw = headers.take(self._file, self._stream, length)
                return raw.decode(errors="surrogateescape")
        return headers.skip(self._data, self._stream, length)

    def _map(self, length: int, depth: int) -> dict[str, Any]:
        items = {}
        for _ in range(length):
            key = self.value(depth)
            if not isinstance(key, str | int) or str(key) in items:
                raise self._file.damaged("one of its keys is repeated, too long or not a name")
            items[str(key)] = self.value(depth)
        return items

    def _number(self, kind: str) -> Any:
        raw = headers.take(self._file, self._stream, struct.calcsize(f">{kind}"))
        return struct.unpack(f">{kind}", raw)[0]


# The longest form of each is valid for every size.
def count(value: int) -> bytes:
    return struct.pack(">BQ", 0xCF, value)


def text(value: str) -> bytes:
    return struct.pack(">BI", 0xDB, len(value.encode())) + value.encode()


def list_head(length: int) -> bytes:
    return struct.pack(">BI", 0xDD, length)


def map_head(length: int) -> bytes:
    return struct.pack(">BI", 0xDF, length)


def binary_head(size: int) -> bytes:
    return struct.pack(">BI", 0xC6, size)


def extension_head(kind: int, size: int) -> bytes:
    return struct.pack(">BIb", 0xC9, size, kind)

"""MessagePack, by offsets. The library would load every array's bytes into memory."""

import os
import struct
from dataclasses import dataclass
from typing import Any

from streamvit.formats.common import headers
from streamvit.io import limits
from streamvit.io.files import Seekable

TRUE = b"\xc3"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_WIDTHS = {kind: struct.calcsize(f">{kind}") for kind in _NUMBERS.values()}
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
# What we write. The longest form of each is valid for every size.
_LONGEST = {kind: code for code, (kind, length) in _SIZED.items() if length == "I"}


@dataclass(frozen=True, slots=True)
class Extension:
    kind: int
    data: Seekable


def load(data: Seekable) -> Any:
    """Parse the one value in `data`. Binaries and long texts come as their place in the file."""
    with data.stream() as stream:
        values = limits.Tally(data.file, "values", limits.MOST_ENTRIES_IN_ALL)
        value = _Parser(data, stream, values).value(depth=0)
        if stream.tell() < data.size:
            raise data.file.damaged(f"{data.size - stream.tell():,} bytes follow its last value")
        return value


def check_counts(data: Seekable) -> None:
    """Refuse too many values or arrays, keeping nothing. Damage is left to `load`."""
    values = arrays = 0
    pending, most_values, most_arrays = 1, limits.MOST_ENTRIES_IN_ALL, limits.MOST_ENTRIES
    with data.stream() as stream:
        while pending and values <= most_values and arrays <= most_arrays:
            if not (first := stream.read(1)):
                break
            values += 1
            pending -= 1
            if (code := first[0]) in _SHORT:
                kind, length = _SHORT[code]
            elif code in _SIZED:
                kind, field = _SIZED[code]
                length = int.from_bytes(stream.read(_WIDTHS[field]))
            elif code in _NUMBERS:
                kind, length = "number", _WIDTHS[_NUMBERS[code]]
            else:
                continue
            if kind in ("map", "list"):
                pending += 2 * length if kind == "map" else length
            else:
                is_array = kind == "extension"
                arrays += is_array
                stream.seek(length + is_array, os.SEEK_CUR)
    limits.check_limit(data.file, "values or more", values, most_values)
    limits.check_limit(data.file, "tensors or more", arrays, most_arrays)


@dataclass
class _Parser(headers.Scanner):
    values: limits.Tally

    def value(self, depth: int) -> Any:
        self.values.add(1)
        limits.check_depth(self.data.file, depth)
        [code] = self.take(1)
        if code < 0x80 or code >= 0xE0:
            return code if code < 0x80 else code - 0x100
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _NUMBERS:
            return self.number(f">{_NUMBERS[code]}")
        if code in _SHORT:
            return self._sized(*_SHORT[code], depth)
        if code in _SIZED:
            kind, length = _SIZED[code]
            return self._sized(kind, self.number(f">{length}"), depth)
        position = self.stream.tell()
        raise self.data.file.damaged(f"it is not valid MessagePack near byte {position:,}")

    def _sized(self, kind: str, length: int, depth: int) -> Any:
        match kind:
            case "map":
                return self._map(length, depth + 1)
            case "list":
                return [self.value(depth + 1) for _ in range(length)]
            case "extension":
                return Extension(self.number("b"), self.skip(length))
            case "text" if length <= limits.MOST_NAME_BYTES:
                return self.take(length).decode(errors="surrogateescape")
        return self.skip(length)

    def _map(self, length: int, depth: int) -> dict[str, Any]:
        items = {}
        for _ in range(length):
            key = self.value(depth)
            if not isinstance(key, str | int) or str(key) in items:
                raise self.data.file.damaged("one of its keys is repeated, too long or not a name")
            items[str(key)] = self.value(depth)
        return items


def count(value: int) -> bytes:
    return struct.pack(">BQ", 0xCF, value)


def text(value: str) -> bytes:
    return head("text", len(value.encode())) + value.encode()


def head(kind: str, length: int) -> bytes:
    """Encode the start of a map, list, binary or text, or of an extension up to its type."""
    return struct.pack(">BI", _LONGEST[kind], length)

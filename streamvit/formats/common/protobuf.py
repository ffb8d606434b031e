"""Protobuf's wire format, by offsets. The library would load every payload into memory."""

from collections.abc import Iterator
from typing import BinaryIO

_VARINT = 0
_DELIMITED = 2
_FIXED_32 = 5

# A number, or where a length-delimited payload lies in the file.
Value = int | range


class WireError(Exception):
    """The bytes are not a message. `needed` is how far a field reached, if it overran."""

    def __init__(self, offset: int, needed: int | None = None) -> None:
        self.offset = offset
        self.needed = needed


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def number_field(field: int, value: int) -> bytes:
    return varint(field << 3 | _VARINT) + varint(value)


def delimited_field(field: int, payload: bytes, following: int = 0) -> bytes:
    """Encode a field whose payload goes on for `following` more bytes, which the caller writes."""
    return varint(field << 3 | _DELIMITED) + varint(len(payload) + following) + payload


def fields(
    stream: BinaryIO, message: range, *, with_floats: bool = False
) -> Iterator[tuple[int, Value]]:
    """Yield each field's number and value. The caller may move the stream between fields."""
    position = message.start
    while position < message.stop:
        start = position
        key, position = _read_varint(stream, position, message.stop)
        if key & 7 in (_VARINT, _DELIMITED):
            value, position = _read_varint(stream, position, message.stop)
        elif key & 7 == _FIXED_32 and with_floats:
            value = 4  # It is given as a payload of that length.
        else:
            raise WireError(start)
        if key & 7 == _VARINT:
            yield key >> 3, value
        elif position + value > message.stop:
            raise WireError(start, needed=position + value)
        else:
            yield key >> 3, range(position, position + value)
            position += value


def packed_numbers(stream: BinaryIO, payload: range) -> Iterator[int]:
    position = payload.start
    while position < payload.stop:
        value, position = _read_varint(stream, position, payload.stop)
        yield value


def _read_varint(stream: BinaryIO, start: int, stop: int) -> tuple[int, int]:
    stream.seek(start)
    value = 0
    for index, byte in enumerate(stream.read(min(10, stop - start))):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise WireError(start, needed=stop + 1 if stop - start < 10 else None)

"""Pickles, assembled by hand: the pickle module can only name classes that it has imported."""

import pickle
import struct
from collections.abc import Iterable

FALSE = pickle.NEWFALSE
EMPTY_DICT = pickle.EMPTY_DICT
SETITEM = pickle.SETITEM
STOP = pickle.STOP


def protocol(version: int) -> bytes:
    return pickle.PROTO + bytes([version])


def text(value: str) -> bytes:
    encoded = value.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def count(value: int) -> bytes:
    if value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)


def sequence(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def dictionary(items: Iterable[tuple[str, bytes]]) -> bytes:
    pairs = b"".join(text(key) + value for key, value in items)
    return pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS


def reference(dotted_name: str) -> bytes:
    module, _, name = dotted_name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def call(dotted_name: str, *arguments: bytes) -> bytes:
    return reference(dotted_name) + sequence(arguments) + pickle.REDUCE


def call_around_bytes(dotted_name: str, arguments: bytes, size: int) -> tuple[bytes, bytes]:
    """What goes before and after the `size` bytes of a last argument. It needs protocol 5."""
    bytearray_head = pickle.BYTEARRAY8 + struct.pack("<Q", size)
    before = reference(dotted_name) + pickle.MARK + arguments + bytearray_head
    return before, pickle.TUPLE + pickle.REDUCE


def persistent(*items: bytes) -> bytes:
    return sequence(items) + pickle.BINPERSID

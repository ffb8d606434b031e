"""Pickles, assembled by hand: the pickle module can only name classes that it has imported.

All of it is protocol 2, the one that torch loads with `weights_only=True`.
"""

import pickle
import struct
from collections.abc import Iterable

FALSE = pickle.NEWFALSE


def document(value: bytes) -> bytes:
    return pickle.PROTO + b"\x02" + value + pickle.STOP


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


def persistent(*items: bytes) -> bytes:
    return sequence(items) + pickle.BINPERSID

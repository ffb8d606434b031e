"""Pickles, read without importing or calling anything, and assembled by hand.

A pickle is a program for a stack machine. This machine only records what each instruction asks
for: a class or function becomes a `Global`, and a call or a new object an `Instance`. Large
payloads stay in the file.
"""

import pickle
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from streamvit.formats.common import headers, pickle_census
from streamvit.io import documents
from streamvit.io.compression import Blob, Encoded
from streamvit.io.files import HeldBytes, Seekable

_LONGEST_HELD = 4096  # Longer texts stay in the file, as all bytes do.
_LONGEST_GLOBAL = 256


@dataclass(frozen=True, slots=True)
class Global:
    name: str  # With its module, as in "torch.FloatStorage".


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    maker: Any
    arguments: Any = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)  # Appended ones go under their numbers.


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Persistent:
    """A reference to something outside the pickle, such as a torch storage."""

    identity: Any


@dataclass(frozen=True, slots=True, eq=False)
class Payload:
    data: Seekable
    is_utf8: bool


@dataclass(frozen=True)
class Pickle:
    value: Any
    persistent: list[Persistent]
    end: int


def load(data: Blob, start: int = 0) -> Pickle:
    if isinstance(data, Encoded):
        documents.check_size(data)
    pickle_census.check(data, start)
    if isinstance(data, Encoded):
        data = HeldBytes(data.file, documents.load(data))
    with data.stream() as stream:
        stream.seek(start)
        machine = _Machine(data, stream)
        try:
            return Pickle(machine.run(), machine.persistent, stream.tell())
        # An instruction that finds the stack, the memo or its operands not as it needs them.
        except (LookupError, TypeError, ValueError):
            fault = f"its pickle is not valid near byte {stream.tell():,}"
            raise data.file.damaged(fault) from None


def items_of(node: Any) -> dict[Any, Any] | None:
    """Return the items of a dict or an OrderedDict, or None for anything else."""
    return node.items if isinstance(node, Instance) else node if isinstance(node, dict) else None


def fields_of(node: Any) -> dict[Any, Any]:
    """Return an object's attributes. Anything else has none."""
    match node:
        case Instance(state=dict(fields) | [None, dict(fields)]):  # The second has slots.
            return fields
    return {}


_BYTE, _WORD, _QUAD = "<B", "<I", "<Q"
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_NUMBERS = {pickle.BININT1: _BYTE, pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"}
# Each with the field that gives its length, and its encoding. Latin-1 is for Python 2's strings.
_SIZED = {
    pickle.SHORT_BINUNICODE: (_BYTE, "utf-8"),
    pickle.BINUNICODE: (_WORD, "utf-8"),
    pickle.BINUNICODE8: (_QUAD, "utf-8"),
    pickle.SHORT_BINSTRING: (_BYTE, "latin-1"),
    pickle.BINSTRING: (_WORD, "latin-1"),
    pickle.SHORT_BINBYTES: (_BYTE, None),
    pickle.BINBYTES: (_WORD, None),
    pickle.BINBYTES8: (_QUAD, None),
    pickle.BYTEARRAY8: (_QUAD, None),
}
_TUPLES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
# A set is read as a list, since to hash a deeply nested tuple would overflow the C stack.
_EMPTY = {pickle.EMPTY_DICT: dict, pickle.EMPTY_LIST: list, pickle.EMPTY_SET: list}


class _Machine(headers.Scanner):
    def __init__(self, data: Seekable, stream: BinaryIO) -> None:
        super().__init__(data, stream)
        self.persistent: list[Persistent] = []
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self) -> Any:
        while (code := self.take(1)) != pickle.STOP:
            if not self._change(code):
                self._stack.append(self._make(code))
        return self._stack.pop()

    def _change(self, code: bytes) -> bool:
        """Follow an instruction that makes no new value, if this is one."""
        match code:
            case pickle.BINPUT | pickle.LONG_BINPUT:
                slot = self.number(_BYTE if code == pickle.BINPUT else _WORD)
                self._memo[slot] = self._stack[-1]
            case pickle.MEMOIZE:
                self._memo[len(self._memo)] = self._stack[-1]
            case pickle.MARK:
                self._marks.append(len(self._stack))
            case pickle.SETITEM | pickle.SETITEMS:
                self._set_items(self._pop(2) if code == pickle.SETITEM else self._pop_marked())
            case pickle.APPEND | pickle.APPENDS | pickle.ADDITEMS:
                self._append(self._pop(1) if code == pickle.APPEND else self._pop_marked())
            case pickle.BUILD:
                state = self._stack.pop()
                _expect(self._stack[-1], Instance).state = state
            case pickle.POP:
                self._stack.pop()
            case pickle.POP_MARK:
                self._pop_marked()
            case pickle.PROTO | pickle.FRAME:
                self.take(1 if code == pickle.PROTO else 8)
            case pickle.READONLY_BUFFER:
                pass
            case _:
                return False
        return True

    def _make(self, code: bytes) -> Any:
        if code in _NUMBERS:
            return self.number(_NUMBERS[code])
        if code in _SIZED:
            return self._sized(*_SIZED[code])
        if code in _TUPLES:
            return tuple(self._pop(_TUPLES[code]))
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _EMPTY:
            return _EMPTY[code]()
        match code:
            case pickle.BINGET | pickle.LONG_BINGET:
                return self._memo[self.number(_BYTE if code == pickle.BINGET else _WORD)]
            case pickle.TUPLE | pickle.FROZENSET:
                return tuple(self._pop_marked())
            case pickle.REDUCE | pickle.NEWOBJ:
                return Instance(*self._pop(2))
            case pickle.NEWOBJ_EX:
                maker, arguments, keywords = self._pop(3)
                return Instance(maker, arguments, items=_expect(keywords, dict))
            case pickle.OBJ:
                maker, *arguments = self._pop_marked()
                return Instance(maker, tuple(arguments))
            case pickle.GLOBAL:
                return Global(f"{self._line()}.{self._line()}")
            case pickle.STACK_GLOBAL:
                return Global(".".join(self._pop(2))[:_LONGEST_GLOBAL])
            case pickle.BINPERSID:
                self.persistent.append(Persistent(self._stack.pop()))
                return self.persistent[-1]
            case pickle.LONG1:
                return int.from_bytes(self.take(self.number(_BYTE)), "little", signed=True)
            case pickle.LONG4:
                return self._sized(_WORD, None)  # Too large to be a size or an offset.
            case pickle.INT:
                return int(self._line())
            case pickle.DUP:
                return self._stack[-1]
        raise ValueError(code)

    def _set_items(self, flat: list[Any]) -> None:
        target = self._stack[-1]
        items = target.items if isinstance(target, Instance) else _expect(target, dict)
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            items[_as_key(key)] = value

    def _append(self, values: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Instance):
            target.items.update(enumerate(values, start=len(target.items)))
        else:
            _expect(target, list).extend(values)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())

    def _sized(self, length_field: str, encoding: str | None) -> str | Payload:
        length = self.number(length_field)
        if encoding and length <= _LONGEST_HELD:
            return self.take(length).decode(encoding, "surrogatepass")
        return Payload(self.skip(length), encoding == "utf-8")

    def _line(self) -> str:
        return self.stream.readline(pickle_census.LONGEST_LINE).decode().removesuffix("\n")


def _as_key(value: Any) -> Any:
    """Make a value safe as a dict's key.

    A tuple may be too deep to hash, and any number of large integers may have one hash.
    """
    if isinstance(value, tuple):
        return Instance(tuple, value)
    return str(value) if isinstance(value, int) and value.bit_length() > 60 else value


def _expect(value: Any, kind: type[Any]) -> Any:
    if not isinstance(value, kind):
        raise TypeError(kind)
    return value


# The pieces of a new pickle. The pickle module could only name classes that it has imported.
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
    """Pickle a call, as what precedes and follows a last argument of `size` bytes (protocol 5)."""
    bytearray_head = pickle.BYTEARRAY8 + struct.pack("<Q", size)
    before = reference(dotted_name) + pickle.MARK + arguments + bytearray_head
    return before, pickle.TUPLE + pickle.REDUCE


def persistent(*items: bytes) -> bytes:
    return sequence(items) + pickle.BINPERSID

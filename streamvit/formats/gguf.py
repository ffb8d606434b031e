"""GGUF, llama.cpp's format: typed metadata, a table of tensors, and then their aligned data."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from math import prod
from typing import Self

import numpy as np

from streamvit.errors import Error
from streamvit.formats import Entry, FileFormat, Segment, size_of
from streamvit.formats.common import headers
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.io.workspace import Buffer
from streamvit.sizes import MIB
from streamvit.tensor import Tensor
from streamvit.tensor.block_types import BLOCK_TYPES
from streamvit.tensor.dtypes import DType

MOST_KEYS = 10_000
MOST_TEXTS = 4_000_000  # In all of its arrays.
MOST_HELD_BYTES = 16 * MIB  # Of its keys, and of the texts that are in no array.

_MAGIC, _VERSION, _ALIGNMENT = b"GGUF", 3, 32
_LONGEST_NAME, _MOST_AXES = 63, 4
_CODES = {
    DType.FLOAT32: 0,
    DType.FLOAT16: 1,
    DType.BFLOAT16: 30,
    DType.FLOAT64: 28,
    DType.INT8: 24,
    DType.INT16: 25,
    DType.INT32: 26,
    DType.INT64: 27,
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_BLOCK_TYPES = {each.number: each for each in BLOCK_TYPES.values()}
_TEXT, _ARRAY = 8, 9
_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", None, None, "u8", "i8", "f8")
_NUMBERS = {kind: np.dtype(f"<{code}") for kind, code in enumerate(_TYPES) if code}
_KINDS = {dtype: kind for kind, dtype in _NUMBERS.items()}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, eq=False)
class Items:
    """An array of the metadata, as it is stored. A vocabulary is too large to hold as objects."""

    kind: int
    count: int
    data: bytes | FileBytes

    @classmethod
    def of_numbers(cls, numbers: Buffer) -> Self:
        return cls(_KINDS[numbers.dtype], len(numbers), numbers.tobytes())

    @classmethod
    def of_texts(cls, texts: Iterable[bytes]) -> Self:
        stream, count = BytesIO(), 0
        for text in texts:
            stream.write(_text(text))
            count += 1
        return cls(_TEXT, count, stream.getvalue())

    def __eq__(self, other: object) -> bool:
        """Compare the items, wherever they lie."""
        if not isinstance(other, Items) or (self.kind, self.count) != (other.kind, other.count):
            return False
        return self.data is other.data or self.load() == other.load()

    @property
    def are_texts(self) -> bool:
        return self.kind == _TEXT

    def load(self) -> bytes:
        return self.data if isinstance(self.data, bytes) else documents.load(self.data)

    def numbers(self) -> Buffer:
        return np.frombuffer(self.load(), _NUMBERS[self.kind])

    def texts(self) -> Iterator[bytes]:
        stream = BytesIO(self.load())
        return (stream.read(*_LENGTH.unpack(stream.read(8))) for _ in range(self.count))


# An int is 32 bits without a sign and a float has 32 bits, as llama.cpp wants most keys. Any other
# number is NumPy's, so that it is written in the type that it was read in.
Value = str | bool | int | float | np.generic | Items
Metadata = Mapping[str, Value]


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    entries: Sequence[Entry]


def recognise(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def read_header(file: File) -> Header:
    whole = FileBytes.whole(file)
    with whole.stream() as stream:
        held = limits.Tally(file, "bytes of keys and texts", MOST_HELD_BYTES)
        parser = _Parser(whole, stream, held, limits.Tally(file, "texts in arrays", MOST_TEXTS))
        _, version, tensors, keys = parser.unpack("<4sIQQ")
        if version not in (2, _VERSION):
            raise Error(
                f"{file} is a GGUF of version 1, of one after {_VERSION}, or of the other byte "
                "order. Write it again with a recent llama.cpp."
            )
        limits.check_limit(file, "keys", keys, MOST_KEYS)
        limits.check_limit(file, "tensors", tensors, limits.MOST_ENTRIES)
        metadata = {parser.text(): parser.value() for _ in range(keys)}
        if len(metadata) < keys:
            raise file.damaged("it has a key twice")
        # The table is measured against the limits before it is kept.
        table_start, trial = stream.tell(), replace(parser, held=replace(held))
        for _ in range(tensors):
            trial.tensor()
        stream.seek(table_start)
        table = [parser.tensor() for _ in range(tensors)]
        end = stream.tell()

    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment.bit_count() != 1:
        raise file.damaged("its alignment is no power of two")
    entries = []
    position = start = end + -end % alignment
    for name, shape, code, offset in table:
        if start + offset != position:
            raise file.damaged(f"the data of {name!r} does not start where the last tensor's ends")
        entry, size = _entry(whole, name, shape, code, position)
        entries.append(entry)
        position += size + -size % alignment
    return Header(metadata, entries)


def _entry(
    whole: FileBytes, name: str, shape: tuple[int, ...], code: int, position: int
) -> tuple[Entry, int]:
    blocks = _BLOCK_TYPES.get(code)
    if not (blocks or code in _DTYPES):
        raise headers.unknown_dtype(whole.file, name, f"ggml's {code}")
    if blocks and (not shape or shape[-1] % blocks.values):
        raise whole.file.damaged(f"the rows of {name!r} are no whole blocks of {blocks.name}")
    dtype, shape = (DType.UINT8, blocks.shape_of_bytes(shape)) if blocks else (_DTYPES[code], shape)
    data = whole.section(position, prod(shape) * dtype.size)
    make_array = partial(headers.dense, name, dtype, shape, data)
    return Entry((name,), make_array, blocks=blocks), data.size


@dataclass
class _Parser(headers.Scanner):
    data: FileBytes
    held: limits.Tally
    texts: limits.Tally

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def text(self) -> str:
        length = self.number("<Q")
        if length > limits.MOST_NAME_BYTES:  # Damage is likelier than so long a text.
            self.data.section(self.stream.tell(), length)
        self.held.add(length)
        return self.take(length).decode(errors="replace")

    def value(self) -> Value:
        kind = self.number("<I")
        if kind == _ARRAY:
            return self._items(*self.unpack("<IQ"))
        if kind == _TEXT:
            return self.text()
        dtype = self._dtype(kind)
        [number] = np.frombuffer(self.take(dtype.itemsize), dtype)
        if dtype == np.float32:
            return float(str(number))  # By its shortest digits, so that 1e-05 comes back as that.
        value: Value = number.item() if dtype in (np.uint32, np.bool_) else number
        return value

    def _items(self, kind: int, count: int) -> Items:
        start = end = self.stream.tell()
        if kind == _TEXT:
            self.texts.add(count)
            for _ in range(count):
                end += 8 + int.from_bytes(self.take(8), "little")
                self.stream.seek(min(end, self.data.size))
        else:
            end += count * self._dtype(kind).itemsize
        data = self.data.section(start, end - start)
        limits.check_limit(self.data.file, "bytes of header", end, limits.MOST_HEADER_BYTES)
        self.stream.seek(end)
        return Items(kind, count, data)

    def _dtype(self, kind: int) -> np.dtype[np.generic]:
        if kind not in _NUMBERS:
            raise self.data.file.damaged(f"its metadata has a value of the type {kind}")
        return _NUMBERS[kind]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self.text(), self.number("<I")
        limits.check_limit(self.data.file, f"axes in {name!r:.80}", rank, _MOST_AXES)
        *sizes, code, offset = self.unpack(f"<{rank}QIQ")
        return name, tuple(reversed(sizes)), code, offset


def lay_out(tensors: Sequence[Tensor], metadata: Metadata) -> list[Segment]:
    segments: list[Segment] = [struct.pack("<4sIQQ", _MAGIC, _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        segments += [_text(key.encode()), *_encoded(value)]
    table, data, position = [], list[Segment](), 0
    for tensor in tensors:
        name, blocks = tensor.name.encode(), tensor.blocks
        shape = blocks.shape_of_values(tensor.shape) if blocks else tensor.shape
        if len(name) > _LONGEST_NAME or len(shape) > _MOST_AXES:
            raise Error(
                f"GGUF cannot hold {tensor.name!r}: a name has {_LONGEST_NAME} bytes at most, and "
                f"a tensor {_MOST_AXES} axes. Leave it out with --drop."
            )
        code = blocks.number if blocks else _CODES[tensor.dtype]
        fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], code, position)
        table.append(_text(name) + fields)
        padding = bytes(-tensor.nbytes % _ALIGNMENT)
        data += [tensor, padding]
        position += tensor.nbytes + len(padding)
    segments.append(b"".join(table))
    segments.append(bytes(-sum(map(size_of, segments)) % _ALIGNMENT))
    return [each for each in (*segments, *data) if each != b""]


def _encoded(value: Value) -> list[bytes]:
    if isinstance(value, Items):
        return [struct.pack("<IIQ", _ARRAY, value.kind, value.count), value.load()]
    if isinstance(value, str):
        return [struct.pack("<I", _TEXT), _text(value.encode(errors="replace"))]
    number = np.array(value, {int: "<u4", float: "<f4"}.get(type(value)))
    return [struct.pack("<I", _KINDS[number.dtype]), number.tobytes()]


def _text(text: bytes) -> bytes:
    return _LENGTH.pack(len(text)) + text


def read(file: File) -> Sequence[Entry]:
    return read_header(file).entries


FORMAT = FileFormat("gguf", (".gguf",), _CODES, recognise, read, partial(lay_out, metadata={}))

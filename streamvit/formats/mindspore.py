"""MindSpore's .ckpt: a run of protobuf entries, with no index and no magic number.

    entry  = 1: { 1: name, 2: tensor }
    tensor = 1: size (once for each axis), 2: dtype, 3: data

A large tensor is cut into adjacent entries, each with the same name, full shape and dtype.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice, takewhile
from typing import BinaryIO

from streamvit.errors import Error
from streamvit.formats import Data, Entry, FileFormat, Segment
from streamvit.formats.common import headers, protobuf
from streamvit.io import limits
from streamvit.io.extents import Extents
from streamvit.io.files import Checksum, File, FileBytes
from streamvit.sizes import GIB, MIB, show_size
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import BY_NAME, DType

_INTEGERS = ("Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64")
_FLOATS = ("Float16", "BFloat16", "Float32", "Float64")
_LOADABLE = {BY_NAME[code.lower()]: code for code in ("Bool", *_INTEGERS, *_FLOATS)}
# MindSpore saves these too, but cannot load them.
_DTYPES = {code: dtype for dtype, code in _LOADABLE.items()} | {
    "Complex64": DType.COMPLEX64,
    "Complex128": DType.COMPLEX128,
    "Float8E4M3FN": DType.FLOAT8_E4M3FN,
    "Float8E5M2": DType.FLOAT8_E5M2,
}
_SLICE = 512 * MIB
_CRC_MARK = b"crc_num"
_TRAILER = len(_CRC_MARK) + 10
_START = re.compile(rb"\x0a[\x80-\xff]{0,9}[\x01-\x7f]\x0a")
_MOST_FIELDS = limits.MOST_AXES + 8


@dataclass(frozen=True, slots=True)
class _Slice:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: range


def recognise(head: bytes) -> bool:
    return _START.match(head) is not None


def read(file: File) -> Iterator[Entry]:
    end, checksum = file.size, None
    with FileBytes.whole(file).stream() as stream:
        stream.seek(max(0, end - _TRAILER))
        if (trailer := stream.read(_TRAILER)).startswith(_CRC_MARK):
            end -= _TRAILER
            expected = int.from_bytes(trailer.removeprefix(_CRC_MARK), "big")
            checksum = Checksum(file, 0, end, expected, "its data")

        for name, group in groupby(_slices(file, stream, end), key=lambda entry: entry.name):
            slices = list(group)
            make_array = partial(_join, file, slices, checksum)
            yield Entry((name,), None if slices[0].dtype == "str" else make_array)


def _slices(file: File, stream: BinaryIO, end: int) -> Iterator[_Slice]:
    try:
        _check_count(file, stream, end)
        for field, message in protobuf.fields(stream, range(end)):
            if field != 1 or isinstance(message, int):
                raise protobuf.WireError(stream.tell())
            try:
                yield _slice(file, stream, message)
            except (protobuf.WireError, UnicodeDecodeError):
                raise protobuf.WireError(message.start) from None
    except protobuf.WireError as error:
        if error.needed:
            raise file.truncated(error.needed + file.size - end) from None
        raise file.damaged(f"there is no valid entry near byte {error.offset:,}") from None


def _check_count(file: File, stream: BinaryIO, end: int) -> None:
    """Refuse too many entries by stepping over them. Damage is left to the slower reading."""
    with suppress(protobuf.WireError):
        entries = islice(protobuf.fields(stream, range(end)), limits.MOST_ENTRIES + 1)
        count = sum(1 for _ in takewhile(lambda entry: entry[0] == 1, entries))
        limits.check_limit(file, "entries or more", count, limits.MOST_ENTRIES)


def _slice(file: File, stream: BinaryIO, message: range) -> _Slice:
    def text(payload: range) -> str:
        limits.check_limit(file, "bytes in a name", len(payload), limits.MOST_NAME_BYTES)
        stream.seek(payload.start)
        return stream.read(len(payload)).decode()

    match list(islice(protobuf.fields(stream, message), 3)):
        case [(1, range() as name), (2, range() as tensor)]:
            pass
        case [(1, range() as name), (3, range())]:
            raise Error(
                f"{text(name)!r} in {file} is a MapParameter, a hash table, which streamvit does "
                "not read. Save the checkpoint again without it."
            )
        case _:
            raise protobuf.WireError(message.start)

    shape: list[int] = []
    match list(islice(protobuf.fields(stream, tensor), _MOST_FIELDS)):
        case [*axes, (2, range() as dtype), (3, range() as data)] if data.stop == tensor.stop:
            for field, size in axes:
                if field != 1:
                    raise protobuf.WireError(tensor.start)
                sizes = [size] if isinstance(size, int) else protobuf.packed_numbers(stream, size)
                shape += islice(sizes, _MOST_FIELDS)
            return _Slice(text(name), text(dtype), tuple(shape), data)
    raise protobuf.WireError(tensor.start)


def _join(file: File, slices: Sequence[_Slice], checksum: Checksum | None) -> Array:
    first = slices[0]
    if first.dtype not in _DTYPES:
        raise headers.unknown_dtype(file, first.name, first.dtype)
    if any((entry.dtype, entry.shape) != (first.dtype, first.shape) for entry in slices):
        raise file.damaged(f"the slices of {first.name!r} differ in shape or dtype")
    extents = Extents.of((entry.data.start, len(entry.data)) for entry in slices)
    # Older releases give a scalar the shape [0].
    shape = () if first.shape == (0,) and extents.size else first.shape
    data = FileBytes.in_pieces(file, extents, checksum)
    return headers.dense(first.name, _DTYPES[first.dtype], shape, data)


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    segments: list[Segment] = []
    for tensor in tensors:
        if tensor.shape == (0,):
            raise Error(
                f"{tensor.name!r} has the shape [0], which MindSpore would load from a .ckpt as a "
                "scalar. Write safetensors instead."
            )
        for start in range(0, max(tensor.nbytes, 1), _SLICE):
            size = min(_SLICE, tensor.nbytes - start)
            segments += [_entry_head(tensor, size), Data(tensor, size)]
    return segments


def _entry_head(tensor: Tensor, size: int) -> bytes:
    """Encode all of an entry that comes before its `size` bytes of data."""
    description = (
        b"".join(protobuf.number_field(1, length) for length in tensor.shape)
        + protobuf.delimited_field(2, _LOADABLE[tensor.dtype].encode())
        + protobuf.delimited_field(3, b"", size)
    )
    name = protobuf.delimited_field(1, tensor.name.encode())
    return protobuf.delimited_field(1, name + protobuf.delimited_field(2, description, size), size)


def advise(size: int) -> list[str]:
    notes = []
    if size >= 512 * MIB:
        notes.append(
            f"MindSpore takes about twice a .ckpt's size to load it: {show_size(2 * size)} here. "
            "For less, write a folder of shards (OUTPUT/ --format mindspore --max-shard-size "
            "SIZE) and load them one by one with load_checkpoint(shard, net)."
        )
    if size >= 2 * GIB:
        notes.append(
            "If MindSpore calls a file past 2 GiB corrupted, protobuf was imported before it: "
            "set PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python."
        )
    return notes


FORMAT = FileFormat("mindspore", (".ckpt",), _LOADABLE, recognise, read, lay_out, advise=advise)

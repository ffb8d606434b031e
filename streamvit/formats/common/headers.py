"""From what a header claims to an array, with the checks that every reader makes on the way."""

import os
import re
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from streamvit.errors import DamagedError, Error
from streamvit.formats import Entry, TextArrayError
from streamvit.io import limits
from streamvit.io.compression import Blob
from streamvit.io.files import File, HeldBytes, Seekable
from streamvit.io.remote.paths import Location
from streamvit.tensor.arrays import Adjusted, Array, Strided
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import BY_NAME, DType

# NumPy's spellings, such as "<f4", which .npy, pickle and zarr all use: the byte order, the
# kind's initial and the size.
NUMPY_CODES = {
    dtype: f"{'|' if dtype.size == 1 else '<'}{dtype[0]}{dtype.size}"
    for dtype in DType
    if dtype.is_in_numpy
}

# NumPy stores bfloat16 as two bytes of no type, and JAX's loaders read those as bfloat16.
_NUMPY_DTYPES = (
    {code[1:]: dtype for dtype, code in NUMPY_CODES.items()} | BY_NAME | {"V2": DType.BFLOAT16}
)


def tallies(source: object) -> tuple[limits.Tally, limits.Tally]:
    """Start the counts of a whole checkpoint's entries, and of the characters in their names."""
    return (
        limits.Tally(source, "entries", limits.MOST_ENTRIES_IN_ALL),
        limits.Tally(source, "characters in its names", limits.MOST_LETTERS_IN_ALL),
    )


def spelled_out(source: object, entries: Callable[[], Iterable[Entry]]) -> list[Entry]:
    """List a tree's entries, after a first pass that counts them and keeps none."""
    deque(bounded(source, entries()), maxlen=0)
    return list(entries())


def bounded(source: object, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Pass entries on within a checkpoint's limits. A branch's key counts in each name below it."""
    count, letters = tallies(source)
    for entry in entries:
        if (depth := len(entry.keys)) > 1:
            limits.check_depth(source, depth)
        count.add(1)
        letters.add(sum(map(len, entry.keys), depth))
        yield entry


@dataclass
class Scanner:
    """Reads a header's fields one after another, from a stream over `data`."""

    data: Seekable
    stream: BinaryIO

    def take(self, count: int) -> bytes:
        if len(taken := self.stream.read(count)) < count:
            raise self.data.file.damaged("it is truncated, or a length in it is wrong")
        return taken

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def skip(self, count: int) -> Seekable:
        """Step over the next `count` bytes, and return them unread."""
        skipped = self.data.section(self.stream.tell(), count)
        self.stream.seek(count, os.SEEK_CUR)
        return skipped


def path_inside(folder: Location, name: object, named_by: File) -> Location:
    """Resolve a name that a file gives, and refuse one that leads out of the folder.

    The name is checked as text. Links are followed: the Hub's cache is made of them.
    """
    if isinstance(name, str) and name.isprintable():
        path = PurePosixPath(name.replace("\\", "/"))
        if not path.is_absolute() and ".." not in path.parts:
            return folder / name
    raise DamagedError(
        f"{named_by} names {name!r}, which is not a file inside its folder. Correct it."
    )


def check_shape(file: File, name: str, dtype: DType, shape: Sequence[Any]) -> None:
    if len(shape) > limits.MOST_AXES:
        limits.check_limit(file, f"axes in {name!r}", len(shape), limits.MOST_AXES)
    extent = dtype.size
    for size in shape:
        # An empty tensor's other sizes are bounded by nothing else.
        if type(size) is not int or size < 0 or (extent := extent * (size or 1)) >= 1 << 63:
            raise file.damaged(f"{name!r} has an impossible shape")


def dense(
    name: str,
    dtype: DType,
    shape: Sequence[int],
    data: Blob,
    *,
    fortran_order: bool = False,
    big_endian: bool = False,
) -> Array:
    """Make an array that fills its data, and refuse a shape that does not agree with its size."""
    check_shape(data.file, name, dtype, shape)
    if (needed := prod(shape) * dtype.size) != data.size:
        raise data.file.damaged(
            f"{name!r} is {dtype} {list(shape)}, which takes {needed:,} bytes, "
            f"but it has {data.size:,}"
        )
    storage = Adjusted(data, dtype, "swap bytes") if big_endian else data
    if not fortran_order:
        return Strided.in_c_order(storage, dtype, tuple(shape))
    backwards = Strided.in_c_order(storage, dtype, tuple(reversed(shape)))
    return backwards.permute(tuple(reversed(range(len(shape)))))


def empty(file: File, dtype: DType, shape: Shape) -> Array:
    """Make an array of no elements, for which the file has no place."""
    return Strided.in_c_order(HeldBytes(file, b""), dtype, shape)


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def unknown_dtype(file: File, name: str, dtype: object) -> Error:
    return Error(
        f"{name!r} in {file} has the dtype {dtype!r}, which streamvit does not read. "
        "Save it again in an ordinary float or integer type."
    )


def numpy_dtype(file: File, name: str, spelling: object) -> tuple[DType, bool]:
    """Find the dtype for a code or a name, and whether it is stored big-endian."""
    if isinstance(spelling, str) and re.fullmatch(r"[<>|][US]\d+", spelling):
        raise TextArrayError(f"{name!r} in {file} holds text, where numbers are expected.")
    if not (isinstance(spelling, str) and spelling.lstrip("<>|=") in _NUMPY_DTYPES):
        raise unknown_dtype(file, name, spelling)
    return _NUMPY_DTYPES[spelling.lstrip("<>|=")], spelling.startswith(">")

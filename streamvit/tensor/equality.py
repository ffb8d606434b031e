"""Tell whether two lazy arrays hold the same values, in little memory."""

import numpy as np

from streamvit.io.workspace import Buffer, allocate
from streamvit.sizes import KIB, MIB
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.reader import Reader

_TILE = 256 * KIB  # Values.


def are_equal(first: Array, second: Array) -> bool:
    """Compare every value, and stop reading at the first difference."""
    if first is second:
        return True
    if first.dtype is not second.dtype and {first.dtype, second.dtype} <= {*CASTABLE}:
        first, second = as_type(first, DType.FLOAT64), as_type(second, DType.FLOAT64)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    memories = allocate(4 * MIB), allocate(4 * MIB)
    with Reader([("", first)]) as ours, Reader([("", second)]) as theirs:
        return all(
            np.array_equal(
                _bits(first.crop(box), ours, memories[0]),
                _bits(second.crop(box), theirs, memories[1]),
            )
            for box in boxes.tiles(first.shape, _TILE, first.fast_axis)
        )


def _bits(array: Array, reader: Reader, memory: Buffer) -> Buffer:
    out, rest = reader.workspace("", memory).carve(array.shape, array.dtype.carrier)
    array.read(out, rest)
    return out

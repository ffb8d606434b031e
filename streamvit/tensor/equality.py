"""Tell whether two lazy arrays hold the same values, in little memory."""

import numpy as np

from streamvit.io.workspace import allocate
from streamvit.sizes import KIB, MIB
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.computed import load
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
    memory, carrier = allocate(2 * MIB), first.dtype.carrier
    with Reader([("", first)]) as ours, Reader([("", second)]) as theirs:
        for box in boxes.tiles(first.shape, _TILE, first.fast_axis):
            left = load(first.crop(box), ours.workspace("", memory))
            right = load(second.crop(box), theirs.workspace("", memory))
            if not np.array_equal(left.ravel().view(carrier), right.ravel().view(carrier)):
                return False
    return True

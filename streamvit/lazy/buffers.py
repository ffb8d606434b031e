"""Working memory. Readers carve theirs from one scratch buffer, which therefore bounds them."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamvit.lazy.boxes import Shape

Buffer = NDArray[Any]

# Fills a flat, contiguous buffer with a source's elements, from the given one on.
Read = Callable[[int, Buffer], None]

_ALIGNMENT = 64


def allocate(size: int) -> Buffer:
    return np.empty(size, np.uint8)


def carve(scratch: Buffer, shape: Shape, dtype: np.dtype[Any]) -> tuple[Buffer, Buffer]:
    """An array from the front of `scratch`, and the scratch that is left."""
    size = prod(shape) * dtype.itemsize
    return scratch[:size].view(dtype).reshape(shape), scratch[size + -size % _ALIGNMENT :]

"""Arrays that are resampled from others, as position tables are for another size.

The weights of a resampling are those of torch's `interpolate`. Positions are worked out in
float32, as torch's are: its rounding shows in the fifth digit.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil, prod

import numpy as np

from streamvit.io.workspace import Buffer, Read, Workspace
from streamvit.tensor.arrays import Array, Derived, Joined, Strided, as_type, reader_of_boxes
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.dtypes import DType

_Filter = Callable[[Buffer], Buffer]

# The longest axis that is resampled, before or after. The weights of one are held in memory.
LONGEST_AXIS = 4096
# Elements at a time, so that the temporaries fit in a thread's allowance.
_PIECE = 1 << 14


def resampled(array: Array, rows: "Taps", columns: "Taps") -> Array:
    """Resample a float array of [rows, columns, channels]. The result has its dtype."""
    wide = DType.FLOAT64 if array.dtype is DType.FLOAT64 else DType.FLOAT32
    storage = _Resampled(as_type(array, wide), rows, columns)
    return as_type(Strided.in_c_order(storage, wide, storage.shape), array.dtype)


def added(array: Array, other: Array) -> Array:
    """Add two arrays of equally many floats. The sum has the first's shape and dtype."""
    terms = array, as_type(other, array.dtype)
    pair = Joined(tuple(each.reshape((1, 1, prod(array.shape))) for each in terms), axis=0)
    total = Taps(np.array([[0, 1]]), np.ones((1, 2)))
    return resampled(pair, total, unchanged(1)).reshape(array.shape)


@dataclass(frozen=True, slots=True, eq=False)
class _Resampled(Derived):
    rows: "Taps"
    columns: "Taps"

    @property
    def shape(self) -> Shape:
        return len(self.rows.indices), len(self.columns.indices), self.array.shape[2]

    def reader(self, workspace: Workspace) -> AbstractContextManager[Read]:
        return reader_of_boxes(self.shape, partial(self._fill, workspace))

    def _fill(self, workspace: Workspace, box: Box, bits: Buffer) -> None:
        (rows, columns, channels), out = box, bits.view(self.array.dtype.value)
        indices, weights = self.columns.indices[columns], self.columns.weights[columns]
        step = max(1, _PIECE // max(self.array.shape[1], len(columns)))
        with np.errstate(all="ignore"):
            for (place, row), first in product(enumerate(rows), range(0, len(channels), step)):
                line = self._line(row, channels[first : first + step], workspace)
                out[place, :, first : first + step] = sum(
                    line[index] * weight[:, None]
                    for index, weight in zip(indices.T, weights.T, strict=True)
                )

    def _line(self, row: int, channels: range, workspace: Workspace) -> Buffer:
        """Compute one row of the result, before its columns are mixed."""
        width, dtype = self.array.shape[1], self.array.dtype
        line = np.zeros((width, len(channels)))
        bits = np.empty((1, *line.shape), dtype.carrier)
        for index, weight in zip(self.rows.indices[row], self.rows.weights[row], strict=True):
            box = (range(index, index + 1), range(width), channels)
            self.array.crop(box).read(bits, workspace)
            line += bits[0].view(dtype.value) * weight
        return line


@dataclass(frozen=True, slots=True, eq=False)
class Taps:
    """How an axis is resampled: element `n` is the sum of `weights[n] * source[indices[n]]`."""

    indices: Buffer
    weights: Buffer


def unchanged(size: int) -> Taps:
    return Taps(np.arange(size)[:, None], np.ones((size, 1)))


def nearest_indices(old: int, new: int) -> list[int]:
    positions = np.arange(new, dtype=np.float32) * np.float32(old / new)
    return [min(int(position), old - 1) for position in positions]


def _triangle(distance: Buffer) -> Buffer:
    return np.asarray(np.maximum(1 - distance, 0))


def _cubic(slope: float, distance: Buffer) -> Buffer:
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _plain(weigh: _Filter, reach: int, old: int, new: int, *, aligned: bool = False) -> Taps:
    """Make the taps of a filter with no antialiasing. Past an edge, the edge repeats."""
    steps = np.arange(new, dtype=np.float32)
    if aligned:
        centres = steps * np.float32((old - 1) / max(new - 1, 1))
    else:
        centres = (steps + 0.5) * np.float32(old / new) - 0.5
    indices = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    return Taps(indices.clip(0, old - 1), weigh(abs(indices - centres[:, None])))


def _antialiased(old: int, new: int) -> Taps:
    """Make Pillow's taps: another cubic, widened when shrinking, and cut off at the edges."""
    stretch = max(old / new, 1)
    reach = ceil(2 * stretch)
    centres = (np.arange(new, dtype=np.float32) + 0.5) * np.float32(old / new)
    indices = np.floor(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
    weights = _cubic(-0.5, abs(indices + 0.5 - centres[:, None]) / stretch)
    weights *= (indices >= 0) & (indices < old)
    return Taps(indices.clip(0, old - 1), weights / weights.sum(axis=1, keepdims=True))


METHODS: Mapping[str, Callable[[int, int], Taps]] = {
    "bicubic": partial(_plain, partial(_cubic, -0.75), 2),
    "bicubic-antialias": _antialiased,
    "bicubic-aligned": partial(_plain, partial(_cubic, -0.75), 2, aligned=True),
    "bilinear": partial(_plain, _triangle, 1),
    "bilinear-aligned": partial(_plain, _triangle, 1, aligned=True),
}

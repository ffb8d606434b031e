"""The sums of a matrix's columns. They take a pass over all of it, so they are kept."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from streamvit.io.workspace import Buffer, Read, Storage, Workspace
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Strided, widened
from streamvit.tensor.computed import load
from streamvit.tensor.dtypes import DType

_PIECE = 1 << 18  # It is fixed, so that the rounding does not depend on the memory of a run.

_summing = threading.RLock()
_kept: WeakKeyDictionary["_ColumnSums", Buffer] = WeakKeyDictionary()


def column_sums(matrix: Array, power: int = 1, divisor: int = 1) -> Array:
    """Sum this power of each column's values, in float32."""
    storage = _ColumnSums(widened(matrix), power, divisor)
    return Strided.in_c_order(storage, DType.FLOAT32, matrix.shape[1:])


def column_means(matrix: Array) -> Array:
    return column_sums(matrix, divisor=matrix.shape[0])


@dataclass(frozen=True, eq=False)
class _ColumnSums:
    matrix: Array
    power: int
    divisor: int

    def storages(self) -> Iterator[Storage]:
        return self.matrix.storages()

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        with _summing:
            if self not in _kept:
                _kept[self] = self._sums(workspace)
            sums = _kept[self]

        def read(start: int, out: Buffer) -> None:
            out[...] = sums[start : start + len(out)].view(out.dtype)

        yield read

    def _sums(self, workspace: Workspace) -> Buffer:
        sums = np.zeros(self.matrix.shape[1])
        with np.errstate(all="ignore"):
            for box in boxes.cover(boxes.whole(self.matrix.shape), _PIECE, 0, 1):
                values = load(self.matrix.crop(box), workspace)
                values **= self.power
                sums[box[1].start : box[1].stop] += values.sum(axis=0, dtype=np.float64)
            return (sums / self.divisor).astype(np.float32)

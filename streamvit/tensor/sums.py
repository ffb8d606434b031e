"""The sums of a matrix's columns. They take a pass over all of it, so they are kept."""

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from streamvit.io.workspace import Buffer, Read, Storage, Workspace
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Derived, Strided, widened
from streamvit.tensor.computed import load
from streamvit.tensor.dtypes import DType
from streamvit.tensor.in_memory import held

_PIECE = 1 << 18  # It is fixed, so that the rounding does not depend on the memory of a run.

_summing = threading.RLock()
_kept: WeakKeyDictionary["_ColumnSums", Storage] = WeakKeyDictionary()


def column_sums(matrix: Array, power: int = 1, divisor: int = 1) -> Array:
    """Sum this power of each column's values, in float32."""
    storage = _ColumnSums(widened(matrix), power, divisor)
    return Strided.in_c_order(storage, DType.FLOAT32, matrix.shape[1:])


def column_means(matrix: Array) -> Array:
    return column_sums(matrix, divisor=matrix.shape[0])


@dataclass(frozen=True, eq=False)
class _ColumnSums(Derived):
    power: int
    divisor: int

    def reader(self, workspace: Workspace) -> AbstractContextManager[Read]:
        with _summing:
            if self not in _kept:
                _kept[self] = held(self._sums(workspace)).storage
            return _kept[self].reader(workspace)

    def _sums(self, workspace: Workspace) -> Buffer:
        sums = np.zeros(self.array.shape[1])
        with np.errstate(all="ignore"):
            for box in boxes.cover(boxes.whole(self.array.shape), _PIECE, 0, 1):
                values = load(self.array.crop(box), workspace)
                values **= self.power
                sums[box[1].start : box[1].stop] += values.sum(axis=0, dtype=np.float64)
            return (sums / self.divisor).astype(np.float32)

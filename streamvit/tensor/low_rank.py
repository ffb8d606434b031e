"""The arithmetic of LoRA and DoRA, on float32 matrices.

Each library sums in an order of its own, so products and norms are the host's on every device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from streamvit.tensor import blas
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.computed import ByRuns, Computed
from streamvit.tensor.operations import Operations, Values
from streamvit.tensor.sums import column_sums

HIGHEST_RANK = 1024  # The factors of one piece are held in memory.

_FEWEST_ROWS = 32
_PRODUCT = 1 << 17  # The elements of one, which stay in the cache until they are added.


def with_product(matrix: Array, left: Array, right: Array, scale: float) -> Array:
    """Return matrix + scale * left @ right."""
    return Computed.by(_WithProduct(matrix, left, right, scale))


def with_lengths(matrix: Array, lengths: Array, *, of_columns: bool) -> Array:
    """Scale each row, or each column, to its length."""
    if of_columns:
        return Computed.by(_ColumnsScaled(matrix, lengths, column_sums(matrix, power=2)))
    return Computed.by(_RowsScaled(matrix, lengths))


@dataclass(frozen=True)
class _WithProduct(ByRuns):
    piece: ClassVar[int] = 1 << 19

    left: Array
    right: Array
    scale: float

    @property
    def grain(self) -> Shape:
        """The shape of each product. How BLAS rounds depends on it, so slabs must not decide it."""
        rows = max(_FEWEST_ROWS, self.left.shape[1])
        return rows, min(self.shape[1], _PRODUCT // rows)

    def inputs(self, box: Box) -> Sequence[Array]:
        (rows, columns), rank = box, range(self.left.shape[1])
        return self.values.crop(box), self.left.crop((rows, rank)), self.right.crop((rank, columns))

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        matrix, (height, width) = values[0], self.grain
        left, right = map(xp.download, values[1:])
        scale = float(np.float32(self.scale))
        for top in range(0, matrix.shape[0], height):
            for first in range(0, matrix.shape[1], width):
                factors = left[top : top + height], right[:, first : first + width]
                product = xp.upload(blas.product(*factors))
                product *= scale
                matrix[top : top + height, first : first + width] += product
        return matrix


@dataclass(frozen=True)
class _RowsScaled(ByRuns):
    lengths: Array

    @property
    def grain(self) -> Shape:
        return _FEWEST_ROWS, self.shape[1]

    def inputs(self, box: Box) -> Sequence[Array]:
        return self.values.crop(box), self.lengths.crop(box[:1])

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        matrix, (rows, lengths) = values[0], map(xp.download, values)
        squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64).astype(np.float32)
        matrix *= xp.upload(lengths / np.sqrt(squares))[:, None]
        return matrix


@dataclass(frozen=True)
class _ColumnsScaled(ByRuns):
    lengths: Array
    squares: Array

    def inputs(self, box: Box) -> Sequence[Array]:
        return self.values.crop(box), self.lengths.crop(box[1:]), self.squares.crop(box[1:])

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        matrix, (lengths, squares) = values[0], map(xp.download, values[1:])
        matrix *= xp.upload(lengths / np.sqrt(squares))
        return matrix

"""Look for NaNs and infinities in lazy tensors, in little memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

import numpy as np

from streamvit.sizes import KIB
from streamvit.tensor import Tensor, boxes
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.computed import Computed, Kernel
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.operations import Operations, Values

_TILE = 128 * KIB  # Values.
_TILES_AT_ONCE = 128  # Those of a remote file are fetched together, into a scratch file.


def first_not_finite(tensors: Iterable[Tensor]) -> Tensor | None:
    """Find the first tensor that holds a NaN or an infinity."""
    tiles = _tiles(tensors)
    while batch := list(islice(tiles, _TILES_AT_ONCE)):
        kernel = _AreFinite(tuple(array for _, array in batch))
        are_finite = Tensor("tiles", Computed.by(kernel), ()).numpy()
        if not are_finite.all():
            return batch[are_finite.argmin()][0]
    return None


def _tiles(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Array]]:
    for tensor in tensors:
        if tensor.dtype in CASTABLE and 0 not in tensor.shape:
            array = as_type(tensor.array, DType.FLOAT32)
            for box in boxes.tiles(array.shape, _TILE, array.fast_axis):
                yield tensor, array.crop(box)


@dataclass(frozen=True)
class _AreFinite(Kernel):
    piece: ClassVar[int] = 1

    tiles: tuple[Array, ...]

    @property
    def shape(self) -> Shape:
        return (len(self.tiles),)

    def inputs(self, box: Box) -> Sequence[Array]:
        return [self.tiles[number] for number in box[0]]

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        found = [np.isfinite(xp.download(each)).all() for each in values]
        return xp.upload(np.array(found, np.float32))

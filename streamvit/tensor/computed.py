"""A computed array: a kernel makes each box of it from boxes of its lazy inputs.

Adapters, dequantizing and quantizing are all such kernels, so they combine in one pass. A kernel
holds only the arithmetic. The array cuts the work into pieces that fit the processor's cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import ClassVar, Self

import numpy as np

from streamvit.io.system import keep_free_memory
from streamvit.io.workspace import Buffer, Storage, Workspace
from streamvit.sizes import MIB
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Cast, Flattened, Joined, Piecewise, Put, Strided
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.dtypes import DType
from streamvit.tensor.kernels import copy
from streamvit.tensor.operations import NUMPY, Operations, Values

# What the inputs and temporaries of one piece may take, in each thread.
PIECE_MEMORY = 5 * MIB


class Kernel(ABC):
    """The arithmetic of an array, as a frozen dataclass whose fields go into a plan's digest."""

    # The elements of the result that are made at a time.
    piece: ClassVar[int] = 1 << 18

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType:
        return DType.FLOAT32

    @property
    def grain(self) -> Shape:
        """The shape of the blocks that it is asked for, each whole but perhaps the last."""
        return (1,) * len(self.shape)

    @abstractmethod
    def inputs(self, box: Box) -> Sequence[Array]:
        """List the regions of other arrays that this box of the result is made from."""

    @abstractmethod
    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        """Compute the box from the values of its inputs, which it may overwrite.

        They are contiguous arrays of `xp`'s library. Types that NumPy lacks come as their bits.
        """


@dataclass(frozen=True)
class ByRuns(Kernel):
    """A kernel that goes along the rows of one array, and makes `made` values of each `taken`."""

    values: Array
    taken: int = field(default=1, kw_only=True)
    made: int = field(default=1, kw_only=True)
    made_as: DType | None = field(default=None, kw_only=True)  # By default, as the values are.

    @property
    def shape(self) -> Shape:
        shape = self.values.shape
        return (*shape[:-1], shape[-1] // self.taken * self.made) if shape else ()

    @property
    def dtype(self) -> DType:
        return self.made_as or self.values.dtype

    @property
    def grain(self) -> Shape:
        return (*super().grain[1:], self.made) if self.values.shape else ()

    def inputs(self, box: Box) -> Sequence[Array]:
        first, last = box[-1].start // self.made, box[-1].stop // self.made
        return [self.values.crop((*box[:-1], range(first * self.taken, last * self.taken)))]


@dataclass(frozen=True, slots=True)
class Computed(Piecewise):
    """A `box` of the kernel's result, with its `axes` in this order."""

    kernel: Kernel
    box: Box
    axes: Shape

    @classmethod
    def by(cls, kernel: Kernel) -> Self:
        return cls(kernel, boxes.whole(kernel.shape), tuple(range(len(kernel.shape))))

    @property
    def shape(self) -> Shape:
        return tuple(len(self.box[axis]) for axis in self.axes)

    @property
    def dtype(self) -> DType:
        return self.kernel.dtype

    @property
    def fast_axis(self) -> int:
        long = [place for place, size in enumerate(self.shape) if size > 1]
        return max(long, key=self.axes.__getitem__, default=0)

    def crop(self, box: Box) -> Array:
        if any(indices.step != 1 for indices in box):
            return Strided.flattening(self, self.shape).crop(box)
        wanted = {axis: slice(at.start, at.stop) for axis, at in zip(self.axes, box, strict=True)}
        return replace(self, box=tuple(own[wanted[axis]] for axis, own in enumerate(self.box)))

    def permute(self, axes: Shape) -> Array:
        return replace(self, axes=tuple(self.axes[axis] for axis in axes))

    def reshape(self, shape: Shape) -> Array:
        return self if shape == self.shape else Strided.flattening(self, shape)

    def read(self, out: Buffer, workspace: Workspace) -> None:
        self.deliver(out, workspace, copy)

    def deliver(self, out: Buffer, workspace: Workspace, put: Put) -> None:
        keep_free_memory()
        out = out.transpose(np.argsort(self.axes))
        for piece in self.pieces():
            values = self._compute(piece, workspace)[boxes.shared_index(piece, self.box)]
            put(values.view(self.dtype.carrier), out[boxes.shared_index(self.box, piece)])
            del values  # Before the next piece is made.

    def storages(self) -> Iterator[Storage]:
        inputs = self.kernel.inputs(boxes.whole(self.kernel.shape))
        return (storage for array in inputs for storage in array.storages())

    def pieces(self) -> Iterator[Box]:
        """Yield the boxes to ask the kernel for. They may reach beyond this one."""
        kernel = self.kernel
        blocks = boxes.in_blocks(self.box, kernel.grain) if 0 not in self.shape else (range(0),)
        for each in boxes.cover(blocks, max(kernel.piece // prod(kernel.grain), 1), 0, 1):
            yield boxes.of_blocks(each, kernel.grain, kernel.shape)

    def _compute(self, piece: Box, workspace: Workspace) -> Buffer:
        values = [load(array, workspace) for array in self.kernel.inputs(piece)]
        with np.errstate(all="ignore"):
            return np.asarray(self.kernel.compute(piece, values, NUMPY))


def load(array: Array, workspace: Workspace) -> Buffer:
    """Read the values of a small array into memory of their own."""
    # So that a chain of kernels holds one piece at a time, however long it is.
    if isinstance(array, Computed) and [*array.pieces()] == [array.box]:
        return np.ascontiguousarray(array._compute(array.box, workspace).transpose(array.axes))
    bits = np.empty(array.shape, array.dtype.carrier)
    array.read(bits, workspace)
    return bits.view(array.dtype.value) if array.dtype.is_in_numpy else bits


def is_computed(array: Array) -> bool:
    """Does any of it come from a kernel?"""
    match array:
        case Joined(members):
            return any(map(is_computed, members))
        case Cast(inner) | Strided(Flattened(inner)):
            return is_computed(inner)
    return isinstance(array, Computed)

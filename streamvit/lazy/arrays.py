"""The kinds of lazy array: strided over a source, joined from others, or cast from another.

Cropping, permuting and reshaping give a new description and read nothing. They are pushed down
to the strided leaves, so reading a region touches only the bytes that it needs.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Protocol, Self

from streamvit.deferred import Buffer
from streamvit.dtypes import DType
from streamvit.lazy import boxes
from streamvit.lazy.boxes import Box, Shape
from streamvit.lazy.casts import cast
from streamvit.lazy.gather import copy, gather
from streamvit.lazy.workspace import Read, Source, Workspace
from streamvit.sizes import MIB

_WINDOW = 1 * MIB


class Array(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def fast_axis(self) -> int:
        """The axis along which the stored elements lie closest together."""

    def crop(self, box: Box) -> "Array": ...

    def permute(self, axes: Shape) -> "Array": ...

    def reshape(self, shape: Shape) -> "Array": ...

    def read(self, out: Buffer, workspace: Workspace) -> None:
        """Fill `out`, of this shape and this dtype's carrier, within the workspace."""

    def sources(self) -> Iterator[Source]: ...


@dataclass(frozen=True, slots=True)
class Strided:
    """The offset and the strides count elements of the source."""

    source: Source
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def in_c_order(cls, source: Source, dtype: DType, shape: Shape) -> Self:
        return cls(source, dtype, shape, boxes.c_strides(shape))

    @property
    def fast_axis(self) -> int:
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return min(axes, key=self.strides.__getitem__, default=0)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, boxes.c_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def crop(self, box: Box) -> Array:
        pairs = list(zip(box, self.strides, strict=True))
        return replace(
            self,
            shape=boxes.shape_of(box),
            strides=tuple(indices.step * stride for indices, stride in pairs),
            offset=self.offset + sum(indices.start * stride for indices, stride in pairs),
        )

    def permute(self, axes: Shape) -> Array:
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def reshape(self, shape: Shape) -> Array:
        strides = boxes.reshaped_strides(self.shape, self.strides, shape)
        if strides is None:
            return Strided.in_c_order(Flattened(self), self.dtype, shape)
        return replace(self, shape=shape, strides=strides)

    def read(self, out: Buffer, workspace: Workspace) -> None:
        capacity = min(_WINDOW, len(workspace.memory) // 2) // self.dtype.size
        window, rest = workspace.carve((capacity,), out.dtype)
        with self.source.reader(rest) as read:
            gather(read, self.offset, self.strides, out, window)

    def sources(self) -> Iterator[Source]:
        return self.source.sources()


@dataclass(frozen=True, slots=True)
class Flattened:
    """Any array as a source, in C order: it serves the reshapes that strides cannot express."""

    array: Array

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            for box in boxes.boxes_of_run(self.array.shape, start, start + len(out)):
                part = self.array.crop(box)
                count = prod(part.shape)
                part.read(out[:count].reshape(part.shape), workspace)
                out = out[count:]

        yield read

    def sources(self) -> Iterator[Source]:
        return self.array.sources()


@dataclass(frozen=True)
class Joined:
    """Parts of one dtype, whose shapes differ along `axis` alone."""

    parts: tuple[Array, ...]
    axis: int

    @cached_property
    def _edges(self) -> Shape:
        return tuple(accumulate((part.shape[self.axis] for part in self.parts), initial=0))

    @cached_property
    def shape(self) -> Shape:
        first = self.parts[0].shape
        return (*first[: self.axis], self._edges[-1], *first[self.axis + 1 :])

    @property
    def dtype(self) -> DType:
        return self.parts[0].dtype

    @property
    def fast_axis(self) -> int:
        return self.parts[0].fast_axis

    def _spans(self, first: int, last: int) -> Iterator[tuple[Array, int, int]]:
        """The parts that hold the indices from `first` to `last`, with where each lies."""
        for number in range(bisect_right(self._edges, first) - 1, bisect_right(self._edges, last)):
            yield self.parts[number], self._edges[number], self._edges[number + 1]

    def crop(self, box: Box) -> Array:
        wanted = box[self.axis]
        before, after = box[: self.axis], box[self.axis + 1 :]
        parts = []
        for part, start, stop in self._spans(wanted[0], wanted[-1]) if wanted else ():
            if inside := wanted[bisect_left(wanted, start) : bisect_left(wanted, stop)]:
                indices = range(inside[0] - start, inside[-1] + 1 - start, inside.step)
                parts.append(part.crop((*before, indices, *after)))
        if not parts:
            return self.parts[0].crop((*before, range(0), *after))
        return parts[0] if len(parts) == 1 else Joined(tuple(parts), self.axis)

    def permute(self, axes: Shape) -> Array:
        return Joined(tuple(part.permute(axes) for part in self.parts), axes.index(self.axis))

    def reshape(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        return Strided.in_c_order(Flattened(self), self.dtype, shape)

    def read(self, out: Buffer, workspace: Workspace) -> None:
        for part, (start, stop) in zip(self.parts, pairwise(self._edges), strict=True):
            part.read(out[(slice(None),) * self.axis + (slice(start, stop),)], workspace)

    def sources(self) -> Iterator[Source]:
        return (source for part in self.parts for source in part.sources())


@dataclass(frozen=True, slots=True)
class Cast:
    array: Array
    dtype: DType

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def fast_axis(self) -> int:
        return self.array.fast_axis

    def crop(self, box: Box) -> Array:
        return Cast(self.array.crop(box), self.dtype)

    def permute(self, axes: Shape) -> Array:
        return Cast(self.array.permute(axes), self.dtype)

    def reshape(self, shape: Shape) -> Array:
        return Cast(self.array.reshape(shape), self.dtype)

    def read(self, out: Buffer, workspace: Workspace) -> None:
        # In the source's own order, so that a transpose comes last and moves the new type.
        fast = self.fast_axis
        axes = tuple(sorted(range(out.ndim), key=lambda axis: axis == fast))
        array, out, old = self.array.permute(axes), out.transpose(axes), self.array.dtype
        # The last quarter of the memory is for the array underneath.
        capacity = len(workspace.memory) * 3 // 4 // (old.size + self.dtype.size)
        for box in boxes.tiles(array.shape, capacity, array.fast_axis):
            region = out[boxes.as_index(box)]
            bits, rest = workspace.carve(region.shape, old.carrier)
            array.crop(box).read(bits, rest)
            result = region if region.flags.c_contiguous else rest.carve(bits.shape, out.dtype)[0]
            cast(bits.reshape(-1), old, result.reshape(-1), self.dtype)
            if result is not region:
                copy(result, region)

    def sources(self) -> Iterator[Source]:
        return self.array.sources()

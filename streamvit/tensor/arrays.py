"""The kinds of lazy array: strided over a storage, joined from others, or cast from another.

Cropping, permuting and reshaping give a new description and read nothing. They are pushed down
to the strided leaves, so reading a region touches only the bytes that it needs.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Literal, Protocol, Self

import numpy as np

from streamvit.io.workspace import Buffer, Read, Storage, Workspace
from streamvit.sizes import MIB
from streamvit.tensor import boxes
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.dtypes import DType
from streamvit.tensor.kernels import cast, copy, gather

Adjustment = Literal["swap bytes", "negate", "conjugate"]
Put = Callable[[Buffer, Buffer], None]  # From bits to a region of their shape.

_GATHERED_AT_ONCE = 1 * MIB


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

    def storages(self) -> Iterator[Storage]: ...


class Piecewise(ABC):
    """An array that makes its values in pieces of its own choice, and in memory of their own."""

    __slots__ = ()

    @abstractmethod
    def deliver(self, out: Buffer, workspace: Workspace, put: Put) -> None:
        """Fill `out` as `read` does, with each piece going into its region by way of `put`."""


@dataclass(frozen=True, slots=True)
class Strided:
    """A view of a storage. The offset and the strides count its elements."""

    storage: Storage
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def in_c_order(cls, storage: Storage, dtype: DType, shape: Shape) -> Self:
        return cls(storage, dtype, shape, boxes.c_strides(shape))

    @classmethod
    def flattening(cls, array: Array, shape: Shape) -> Self:
        """View the elements of any array in C order and in this shape."""
        return cls.in_c_order(Flattened(array), array.dtype, shape)

    @property
    def fast_axis(self) -> int:
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return min(axes, key=self.strides.__getitem__, default=0)

    @property
    def is_contiguous(self) -> bool:
        dense = boxes.c_strides(self.shape)
        return self.strides == dense or all(
            size == 1 or stride == wanted
            for size, stride, wanted in zip(self.shape, self.strides, dense, strict=True)
        )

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
            return Strided.flattening(self, shape)
        return replace(self, shape=shape, strides=strides)

    def read(self, out: Buffer, workspace: Workspace) -> None:
        capacity = min(_GATHERED_AT_ONCE, len(workspace.memory) // 2) // self.dtype.size
        scratch, rest = workspace.carve((capacity,), out.dtype)
        with self.storage.reader(rest) as read:
            gather(read, self.offset, self.strides, out, scratch)

    def storages(self) -> Iterator[Storage]:
        return self.storage.storages()


@dataclass(frozen=True, slots=True, eq=False)
class Derived:
    """An array or a storage whose values all come from one other array."""

    array: Array

    def storages(self) -> Iterator[Storage]:
        return self.array.storages()


@dataclass(frozen=True, slots=True)
class Flattened(Derived):
    """Any array as a storage, in C order: it serves the reshapes that strides cannot express."""

    def reader(self, workspace: Workspace) -> AbstractContextManager[Read]:
        array = self.array
        return reader_of_boxes(array.shape, lambda box, out: array.crop(box).read(out, workspace))


def reader_of_boxes(
    shape: Shape, fill: Callable[[Box, Buffer], None]
) -> AbstractContextManager[Read]:
    """Make the reader of a storage that is in C order of this shape, and can `fill` any box."""

    def read(start: int, out: Buffer) -> None:
        for box in boxes.boxes_of_run(shape, start, start + len(out)):
            size = boxes.shape_of(box)
            fill(box, out[: prod(size)].reshape(size))
            out = out[prod(size) :]

    return nullcontext(read)


@dataclass(frozen=True)
class Joined:
    """Arrays of one dtype end to end. Their shapes differ along `axis` alone."""

    members: tuple[Array, ...]
    axis: int

    @cached_property
    def _edges(self) -> Shape:
        return tuple(accumulate((member.shape[self.axis] for member in self.members), initial=0))

    @cached_property
    def shape(self) -> Shape:
        first = self.members[0].shape
        return (*first[: self.axis], self._edges[-1], *first[self.axis + 1 :])

    @property
    def dtype(self) -> DType:
        return self.members[0].dtype

    @property
    def fast_axis(self) -> int:
        return self.members[0].fast_axis

    def _spans(self, first: int, last: int) -> Iterator[tuple[Array, int, int]]:
        """Yield the arrays that hold the indices from `first` to `last`, with where each lies."""
        for number in range(bisect_right(self._edges, first) - 1, bisect_right(self._edges, last)):
            yield self.members[number], self._edges[number], self._edges[number + 1]

    def crop(self, box: Box) -> Array:
        wanted = box[self.axis]
        before, after = box[: self.axis], box[self.axis + 1 :]
        members = []
        for member, start, stop in self._spans(wanted[0], wanted[-1]) if wanted else ():
            if inside := wanted[bisect_left(wanted, start) : bisect_left(wanted, stop)]:
                indices = range(inside[0] - start, inside[-1] + 1 - start, inside.step)
                members.append(member.crop((*before, indices, *after)))
        if not members:
            return self.members[0].crop((*before, range(0), *after))
        return members[0] if len(members) == 1 else Joined(tuple(members), self.axis)

    def permute(self, axes: Shape) -> Array:
        return Joined(tuple(member.permute(axes) for member in self.members), axes.index(self.axis))

    def reshape(self, shape: Shape) -> Array:
        return self if shape == self.shape else Strided.flattening(self, shape)

    def read(self, out: Buffer, workspace: Workspace) -> None:
        for member, (start, stop) in zip(self.members, pairwise(self._edges), strict=True):
            member.read(out[(slice(None),) * self.axis + (slice(start, stop),)], workspace)

    def storages(self) -> Iterator[Storage]:
        return (storage for member in self.members for storage in member.storages())


@dataclass(frozen=True, slots=True)
class Cast(Derived):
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
        if isinstance(self.array, Piecewise):
            self.array.deliver(out, workspace, self._put)
            return
        # In the storage's own order, so that a transpose comes last and moves the new type.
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

    def _put(self, bits: Buffer, region: Buffer) -> None:
        result = region if region.flags.c_contiguous else np.empty(region.shape, region.dtype)
        cast(bits.ravel(), self.array.dtype, result.reshape(-1), self.dtype)
        if result is not region:
            copy(result, region)


def leaves_of(array: Array) -> Iterator[Array]:
    """Yield the arrays that lie under all its joins and casts."""
    if isinstance(array, Joined):
        for member in array.members:
            yield from leaves_of(member)
    elif isinstance(array, Cast):
        yield from leaves_of(array.array)
    else:
        yield array


def as_type(array: Array, dtype: DType) -> Array:
    return array if array.dtype is dtype else Cast(array, dtype)


def wide_enough(array: Array, final: DType | None) -> Array:
    """Widen an array for arithmetic, so that a later cast to `final` is the only rounding."""
    is_narrow = array.dtype in (DType.FLOAT16, DType.BFLOAT16)
    return (
        as_type(array, DType.FLOAT32) if is_narrow and final not in (None, array.dtype) else array
    )


def recast(array: Array, dtype: DType) -> Array:
    """Cast an array in place of any casts that it ends with, so that it is rounded once."""
    match array:
        case Cast(inner):
            return recast(inner, dtype)
        case Joined(members, axis):
            return Joined(tuple(recast(member, dtype) for member in members), axis)
    return as_type(array, dtype)


def widened(array: Array) -> Array:
    """Cast to float32, taking the result of earlier arithmetic from before it was rounded.

    Unlike `recast`, it keeps any other cast, whose rounded values are the ones to go on from.
    """
    if isinstance(array, Cast) and array.array.dtype is DType.FLOAT32:
        return array.array
    return as_type(array, DType.FLOAT32)


@dataclass(frozen=True, slots=True)
class Adjusted:
    """A storage whose elements each need a fix to their bits."""

    storage: Storage
    dtype: DType
    adjustment: Adjustment

    def storages(self) -> Iterator[Storage]:
        return self.storage.storages()

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            read_stored(start, out)
            self._adjust(out)

        with self.storage.reader(workspace) as read_stored:
            yield read

    def _adjust(self, bits: Buffer) -> None:
        is_complex = self.dtype.startswith("complex")
        numbers = bits.view(f"u{self.dtype.size // 2}") if is_complex else bits
        sign = 1 << (8 * numbers.itemsize - 1)
        if self.adjustment == "swap bytes":
            numbers.byteswap(inplace=True)
        elif self.adjustment == "conjugate":
            if is_complex:
                numbers[1::2] ^= sign
        elif "int" in self.dtype:
            np.negative(numbers, out=numbers)
        else:
            numbers ^= sign

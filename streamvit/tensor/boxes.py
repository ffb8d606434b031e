"""Arithmetic on shapes and boxes. A box is one range of indices for each axis."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import isqrt, prod
from operator import mul
from types import EllipsisType

Shape = tuple[int, ...]
Box = tuple[range, ...]

# Each stripe of a transposed matrix reads through all of its source. Up to this many passes,
# that is cheaper than square tiles, which take a read and a write for each row.
_MOST_STRIPES = 16
# A model has few shapes and may have 100,000 tensors, which then share these results.
_remembered = lru_cache(maxsize=1024)


@_remembered
def whole(shape: Shape) -> Box:
    return tuple(range(size) for size in shape)


def at(corner: Sequence[int], shape: Shape) -> Box:
    return tuple(range(start, start + size) for start, size in zip(corner, shape, strict=True))


def shape_of(box: Box) -> Shape:
    return tuple(len(indices) for indices in box)


def as_index(box: Box) -> tuple[slice | EllipsisType, ...]:
    """Spell a box as an index of NumPy. The ellipsis gets a view even of a scalar."""
    return (*(slice(indices.start, indices.stop, indices.step) for indices in box), ...)


def shared_index(box: Box, other: Box) -> tuple[slice, ...]:
    """Index, in the values of a box, what it shares with another. Both have unit steps."""
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(two.start - one.start, 0), two.stop - one.start) for one, two in pairs)


def in_blocks(box: Box, block: Shape) -> Box:
    """Return the numbers of the blocks of this shape that a box of unit steps touches."""
    pairs = zip(box, block, strict=True)
    return tuple(range(indices.start // size, -(-indices.stop // size)) for indices, size in pairs)


def grid_of(shape: Shape, block: Shape) -> Shape:
    """Count the blocks of this shape along each axis. The last may be cut short."""
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def of_blocks(numbers: Box, block: Shape, shape: Shape) -> Box:
    """Return the box that the blocks of these numbers make, in an array of `shape`."""
    axes = zip(numbers, block, shape, strict=True)
    return tuple(range(own.start * size, min(own.stop * size, end)) for own, size, end in axes)


@_remembered
def c_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span_of(shape: Shape, strides: Shape) -> int:
    """Count the elements of a storage from a view's first to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def tiles(shape: Shape, capacity: int, fast_axis: int, box: Box | None = None) -> Iterator[Box]:
    """Cover `shape`, or a `box` of it, with boxes of `capacity` at most.

    The boxes are stripes, each one run of C order, unless the source runs along another
    `fast_axis` than the last and is too large to pass over for every stripe.
    """
    thickness = isqrt(capacity) if prod(shape) > _MOST_STRIPES * capacity else 1
    return cover(whole(shape) if box is None else box, capacity, fast_axis, thickness)


def cover(box: Box, capacity: int, axis: int, thickness: int) -> Iterator[Box]:
    """Cover a box with boxes of `capacity` in C order, so thick along `axis` where that fits."""
    shape = shape_of(box)
    if 0 in shape:
        return
    if prod(shape) <= capacity:
        yield box
        return
    steps = [1] * len(shape)
    steps[axis] = min(shape[axis], thickness, capacity)
    for each in reversed(range(len(shape))):
        steps[each] = min(shape[each], capacity // (prod(steps) // steps[each]))
    for corner in product(*(indices[::step] for indices, step in zip(box, steps, strict=True))):
        yield tuple(
            range(start, min(start + step, indices.stop))
            for start, step, indices in zip(corner, steps, box, strict=True)
        )


def runs(shape: Shape, box: Box) -> Iterator[tuple[range, int]]:
    """Yield the stretches of C order that make up a box of unit steps.

    They come in series that are evenly spaced: the starts, and the length of each.
    """
    strides = c_strides(shape)
    axis = max((axis for axis, size in enumerate(shape) if len(box[axis]) < size), default=0)
    length = prod(shape_of(box)[axis:])
    step, count = (strides[axis - 1], len(box[axis - 1])) if axis else (length, 1)
    corner = [indices.start for indices in box]
    for outer in product(*box[: max(axis - 1, 0)]):
        start = sum(map(mul, (*outer, *corner[len(outer) :]), strides))
        yield range(start, start + count * step, step), length


def boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the few boxes that make up a stretch of C order, in that order."""
    if not shape:
        yield ()
        return
    row = prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield (range(index, index + rows), *whole(shape[1:]))
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for inner in boxes_of_run(shape[1:], within, end):
                yield (range(index, index + 1), *inner)
            start += end - within


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Find strides that show the same elements in `new_shape`, where there are any."""
    if 0 in shape:
        return c_strides(new_shape)
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))

    new_strides: list[int] = []
    remaining = stride = 1
    for size in reversed(new_shape):
        if remaining == 1 and size > 1:
            remaining, stride = merged.pop()
        if remaining % size:
            return None
        new_strides.insert(0, stride)
        remaining //= size
        stride *= size
    return tuple(new_strides)

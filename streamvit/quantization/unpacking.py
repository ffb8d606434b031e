"""The steps that turn a quantized weight into floats: unpack codes, look them up, and scale."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd, prod
from typing import Any, Literal

import numpy as np

from streamvit.errors import DamagedError
from streamvit.formats.common.headers import is_count
from streamvit.quantization import Layer
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.computed import ByRuns, Computed, Kernel
from streamvit.tensor.dtypes import CASTABLE, FLOAT8, DType
from streamvit.tensor.in_memory import held
from streamvit.tensor.operations import Operations, Values

Operator = Literal["add", "subtract", "multiply", "divide"]

SCALES = (*CASTABLE, *FLOAT8, DType.UINT8)  # The dtypes that `as_scales` takes.

_FLOAT4 = held(np.outer([1.0, -1.0], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel())
_POWERS_OF_TWO = held(np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32))
_CODES_AT_ONCE = 64  # Of any width, so many fill whole words of any size.
_FEWEST_PICKED = 256  # So that a piece is narrow, and takes few columns of a long table.


def unpacked(words: Array, axis: int, bits: int, count: int, order: Shape = (0,)) -> Array:
    """Unpack `count` codes along an axis, from the lowest bits up.

    Of each run as long as `order`, the code that is stored at `order[i]` comes in place i.
    """
    return Computed.by(_Unpacked(words, axis, bits, count, order))


def integers(
    words: Array, axis: int, bits: int, count: int, order: Shape = (0,), less: int = 0
) -> Array:
    """Unpack codes as floats, with `less` taken off each."""
    table = np.arange(1 << bits, dtype=np.float32) - less
    return looked_up(held(table), unpacked(words, axis, bits, count, order))


def float4(words: Array) -> Array:
    """Unpack the two E2M1 floats of each byte, along the last axis."""
    return looked_up(_FLOAT4, unpacked(words, len(words.shape) - 1, 4, 2 * words.shape[-1]))


def looked_up(table: Array, codes: Array, name: str = "") -> Array:
    """Return table[codes] in float32. `name` is that of codes which may lie outside the table."""
    return Computed.by(_LookedUp(as_type(table, DType.FLOAT32), codes, name))


def as_floats(array: Array) -> Array:
    """Widen any float type, or integers of one byte, to float32."""
    if array.dtype in CASTABLE:
        return as_type(array, DType.FLOAT32)
    return looked_up(_values_of_bytes(array.dtype), array)


def as_scales(stored: Array) -> Array:
    """Widen scales to float32. Plain bytes are E8M0's exponents."""
    return looked_up(_POWERS_OF_TWO, stored) if stored.dtype is DType.UINT8 else as_floats(stored)


@cache
def _values_of_bytes(dtype: DType) -> Array:
    return held(np.arange(256, dtype=np.uint8).view(dtype.to_numpy()).astype(np.float32))


def by_blocks(values: Array, operator: Operator, operands: Array, block: Shape) -> Array:
    """Apply each operand to its block of the values. The last block of an axis may be cut short."""
    grid = boxes.grid_of(values.shape, block)
    return Computed.by(_ByBlocks(values, operator, operands.reshape(grid), block))


def scaled(values: Array, scales: Array, block: Shape, zeros: Array | None = None) -> Array:
    """Return (values - zeros) * scales, with one zero and one scale for each block."""
    centred = by_blocks(values, "subtract", zeros, block) if zeros else values
    return by_blocks(centred, "multiply", scales, block)


def scaled_by_group(layer: Layer, member: str, values: Array, *tables: Array | None) -> Array:
    """Scale each row by the group that `member` gives it. The tables are the scales and zeros."""
    groups = layer.take(member, [DType.INT32, DType.INT64], values.shape[:1])
    scales, zeros = (each and looked_up(each, groups, layer.name_of(member)) for each in tables)
    assert scales
    return scaled(values, scales, (1, 1), zeros)


def block_of(layer: Layer, shape: Shape, scales: Array, stated: Iterable[Any]) -> Shape:
    """Choose what each scale covers. Shapes alone cannot tell, as the last may be cut short."""
    if prod(scales.shape) == 1:
        return shape
    if len(shape) == 2 and scales.shape == shape[:1]:
        return 1, shape[1]
    sizes = [(1, shape[-1]), shape[-2:], *filter(is_pair_of_sizes, stated)]
    blocks = ((1,) * (len(shape) - 2) + tuple(map(min, each, shape[-2:])) for each in sizes)
    fitting = {block for block in blocks if boxes.grid_of(shape, block) == scales.shape}
    if len(fitting) != 1:
        raise layer.damaged(
            f"the config does not say how scales of {list(scales.shape)} cover {list(shape)}"
        )
    return fitting.pop()


def is_pair_of_sizes(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(is_count(size) and size for size in value)


@dataclass(frozen=True)
class _Unpacked(Kernel):
    words: Array
    axis: int
    bits: int
    count: int
    order: Shape

    @property
    def shape(self) -> Shape:
        return (*self.words.shape[: self.axis], self.count, *self.words.shape[self.axis + 1 :])

    @property
    def dtype(self) -> DType:
        return DType.UINT8

    @property
    def grain(self) -> Shape:
        return tuple(_CODES_AT_ONCE if axis == self.axis else 1 for axis in range(len(self.shape)))

    def inputs(self, box: Box) -> Sequence[Array]:
        codes, width = box[self.axis], 8 * self.words.dtype.size
        span = range(codes.start * self.bits // width, -(-codes.stop * self.bits // width))
        return [self.words.crop((*box[: self.axis], span, *box[self.axis + 1 :]))]

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        stream = xp.contiguous(xp.moveaxis(values[0], self.axis, -1)).view(xp.uint8)
        lead, count, run = stream.shape[:-1], len(box[self.axis]), len(self.order)
        codes = xp.empty((*lead, count + -count % run), xp.uint8)
        # After so many codes, the next starts at a byte's edge again.
        period = 8 // gcd(8, self.bits)
        step = period * self.bits // 8
        for place in range(period):
            (byte, shift), out = divmod(place * self.bits, 8), codes[..., place::period]
            found = stream[..., byte::step][..., : out.shape[-1]] >> shift
            if shift + self.bits > 8:
                found |= stream[..., byte + 1 :: step][..., : out.shape[-1]] << 8 - shift
            out[...] = found & (1 << self.bits) - 1
        if run > 1:
            codes = codes.reshape(*lead, -1, run)[..., list(self.order)]
        return xp.moveaxis(codes.reshape(*lead, -1)[..., :count], -1, self.axis)


@dataclass(frozen=True)
class _LookedUp(Kernel):
    table: Array
    codes: Array
    name: str

    @property
    def shape(self) -> Shape:
        return (*self.codes.shape, *self.table.shape[1:])

    @property
    def grain(self) -> Shape:
        return (_FEWEST_PICKED, 1) if len(self.table.shape) == 2 else super().grain

    def inputs(self, box: Box) -> Sequence[Array]:
        rank, rows = len(self.codes.shape), range(self.table.shape[0])
        return self.table.crop((rows, *box[rank:])), self.codes.crop(box[:rank])

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        table, codes = values
        try:
            return xp.take(table, codes.view(getattr(xp, self.codes.dtype.carrier.name)))
        except IndexError:
            raise DamagedError(
                f"{self.name!r} has a number outside 0 to {len(table) - 1}, so the checkpoint is "
                "damaged. Get it again."
            ) from None


@dataclass(frozen=True)
class _ByBlocks(ByRuns):
    operator: Operator
    operands: Array
    block: Shape

    def inputs(self, box: Box) -> Sequence[Array]:
        return self.values.crop(box), self.operands.crop(boxes.in_blocks(box, self.block))

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        result, operands = values
        for axis, (indices, size) in reversed([*enumerate(zip(box, self.block, strict=True))]):
            if size > 1 and operands.shape[axis] > 1:
                edges = (indices.start // size + np.arange(operands.shape[axis] + 1)) * size
                counts = np.diff(edges.clip(indices.start, indices.stop))
                operands = xp.repeat(operands, counts, axis)
        getattr(xp, self.operator)(result, operands, out=result)
        return result

"""The kernels in NumPy: a gather from strided storage, a transpose, and casts between floats.

Casts round bit for bit as torch does, and all NaNs become the same one. Ordinary values go through
numkong's vector instructions. It mishandles some NaNs, so a piece that holds one, an infinity or a
value near overflow goes through NumPy, which is ten times slower.
"""

from functools import cache
from itertools import product
from typing import Literal

import numkong
import numpy as np

from streamvit.io.workspace import Buffer, Read, RowRead
from streamvit.tensor.boxes import Shape, c_strides, span_of
from streamvit.tensor.dtypes import DType

# Reading through a gap of up to this many bytes costs less than another call.
_WIDEST_GAP = 32 * 1024
_BLOCK_ROWS = 256
_BLOCK_ROW_BYTES = 2048
_CACHE_LINE = 64

# Elements at a time: few enough for the last cache, and enough for threads to share the GIL.
_PIECE = 1 << 21
_CAREFUL_PIECE = 1 << 16  # Its temporaries must fit in a thread's allowance.

_INFINITY = {
    DType.FLOAT16: 0x7C00,
    DType.BFLOAT16: 0x7F80,
    DType.FLOAT32: 0x7F80 << 16,
    DType.FLOAT64: 0x7FF0 << 48,
}
# Libraries and devices disagree on a NaN's other bits, and the output must not depend on them.
# Ours is an infinity with the top bit of its fraction set.
QUIET_NAN = {dtype: bits | bits >> 1 for dtype, bits in _INFINITY.items()}
_NAMES: dict[DType, Literal["f16", "bf16", "f32"]] = {
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.FLOAT32: "f32",
}
# For each narrowing, the new type's largest value in the old type's bits.
_LARGEST = {
    (DType.FLOAT32, DType.FLOAT16): 0x477F_E000,
    (DType.BFLOAT16, DType.FLOAT16): 0x477F,
    (DType.FLOAT32, DType.BFLOAT16): 0x7F7F_0000,
}


def gather(read: Read, offset: int, strides: Shape, out: Buffer, scratch: Buffer) -> None:
    """Set `out[index]` to the storage's element `offset + index · strides`."""
    if out.size == 0:
        return
    # Go through the storage in its own order: a transpose then happens in memory.
    strides = tuple(stride for stride, size in zip(strides, out.shape, strict=True) if size > 1)
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    ordered = out.squeeze().transpose(order)
    _gather_rows(read, offset, tuple(strides[axis] for axis in order), ordered, scratch)


def _gather_rows(read: Read, offset: int, strides: Shape, out: Buffer, scratch: Buffer) -> None:
    if out.flags.c_contiguous and strides == c_strides(out.shape):
        read(offset, out.reshape(-1))
        return

    stride, inner = strides[0], strides[1:]
    row_span = span_of(out.shape[1:], inner)
    if row_span > len(scratch):
        for index, row in enumerate(out):
            _gather_rows(read, offset + index * stride, inner, row, scratch)
        return

    far_apart = (stride - row_span) * out.itemsize > _WIDEST_GAP
    if far_apart and out.flags.c_contiguous and inner == c_strides(out.shape[1:]):
        _read_rows(read, offset, stride, out.reshape(len(out), -1))
        return
    pitch = row_span if far_apart else stride
    batch = 1 + (len(scratch) - row_span) // max(pitch, 1)
    scratch_strides = [step * out.itemsize for step in (pitch, *inner)]
    for first in range(0, len(out), batch):
        rows = out[first : first + batch]
        start = offset + first * stride
        if far_apart:
            _read_rows(read, start, stride, scratch[: len(rows) * pitch].reshape(-1, pitch))
        else:
            read(start, scratch[: (len(rows) - 1) * pitch + row_span])
        copy(np.ndarray(rows.shape, out.dtype, scratch, strides=scratch_strides), rows)


def _read_rows(read: Read, offset: int, stride: int, out: Buffer) -> None:
    starts = range(offset, offset + len(out) * stride, stride)
    if not (isinstance(read, RowRead) and read.rows(starts, out)):
        for start, row in zip(starts, out, strict=True):
            read(start, row)


def copy(source: Buffer, out: Buffer) -> None:
    if out.ndim != 2 or out.strides[0] >= out.strides[1]:
        out[...] = source
        return
    # A transpose. Rows that lie a multiple of 4 KiB apart evict each other from the cache, so
    # blocks go through an array with longer rows: two to five times as fast.
    height, width = min(len(out), _BLOCK_ROWS), _BLOCK_ROW_BYTES // out.itemsize
    padded = np.empty((height, width + _CACHE_LINE // out.itemsize), out.dtype)
    for top, left in product(range(0, len(out), height), range(0, out.shape[1], width)):
        block = np.s_[top : top + height, left : left + width]
        rows, columns = out[block].shape
        padded[:rows, :columns] = source[block]
        out[block] = padded[:rows, :columns]


class CastOverflowError(Exception):
    """A finite value would become infinite."""

    def __init__(self, largest: float) -> None:
        self.largest = largest


def cast(bits: Buffer, old: DType, out: Buffer, new: DType) -> None:
    """Fill `out` from `bits`. Both are flat and contiguous, and of their dtype's carrier."""
    can_hurry, limit = _vectors_are_exact(old, new), _limit(old, new)
    for start in range(0, len(bits), _PIECE):
        piece, result = bits[start : start + _PIECE], out[start : start + _PIECE]
        if can_hurry and not _reaches(piece, limit):
            _cast_by_vectors(piece, old, result, new)
        else:
            _cast_with_care(piece, old, result, new)


def _limit(old: DType, new: DType) -> int:
    """Return the bits of the least magnitude that needs care."""
    return _LARGEST.get((old, new), _INFINITY[old])


def _cast_by_vectors(bits: Buffer, old: DType, out: Buffer, new: DType) -> None:
    source, result = (
        numkong.from_pointer(buffer.ctypes.data, buffer.shape, _NAMES[dtype], owner=buffer)
        for buffer, dtype in [(bits, old), (out, new)]
    )
    numkong.astype(source, _NAMES[new], out=result)


@cache
def _vectors_are_exact(old: DType, new: DType) -> bool:
    """Try whether numkong casts exactly. On some processors its kernel flushes subnormals."""
    if old not in _NAMES or new not in _NAMES:
        return False
    bits = np.arange(0, 1 << 16, 29, dtype=old.carrier)
    if old is DType.FLOAT32:  # At and beside the ties of both 16-bit types.
        bits = (bits[:, None] << 16 | np.array([0x1000, 0x3000, 0x8000, 0x8001], "u4")).ravel()
    bits = bits[bits << 1 < _limit(old, new) << 1]
    found, expected = np.empty((2, len(bits)), new.carrier)
    _cast_by_vectors(bits, old, found, new)
    _cast_with_care(bits, old, expected, new)
    return np.array_equal(found, expected)


def _cast_with_care(bits: Buffer, old: DType, out: Buffer, new: DType) -> None:
    largest = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(bits), _CAREFUL_PIECE):
            piece = np.s_[start : start + _CAREFUL_PIECE]
            values, result = values_of(bits[piece], old), out[piece]
            _round(values, result, new)
            result[np.isnan(values)] = QUIET_NAN[new]
            if has_special_values(result, new):
                lost = values[np.isfinite(values) & np.isinf(values_of(result, new))]
                largest = max(largest, lost.min(initial=0), lost.max(initial=0), key=abs)
    if largest:
        raise CastOverflowError(float(largest))


def values_of(bits: Buffer, dtype: DType) -> Buffer:
    if dtype is DType.BFLOAT16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(dtype.value)


def _round(values: Buffer, out: Buffer, new: DType) -> None:
    # torch takes float64 to 16 bits by way of float32, and so rounds twice.
    single = values.astype(np.float32, copy=False)
    if new is not DType.BFLOAT16:
        out.view(new.value)[...] = single
        return
    # To nearest, ties to even.
    bits = single.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    out[...] = rounded


def has_special_values(bits: Buffer, dtype: DType) -> bool:
    """Is any value infinite or NaN? On integers this is 25 times faster than `isinf`."""
    return _reaches(bits, _INFINITY[dtype])


def _reaches(bits: Buffer, limit: int) -> bool:
    """Is any value NaN, or at least as large in magnitude as the one whose bits are `limit`?"""
    sign = 1 << (8 * bits.itemsize - 1)
    # Most weights are all below 2, which one quick pass shows by their exponents' top bit.
    if bits.nbytes % 8 == 0:
        merged = np.bitwise_or.reduce(bits.view(np.uint64), keepdims=True).view(bits.dtype)
        if not (merged & sign >> 1).any():
            return False
    return bool(bits.view(f"i{bits.itemsize}").max() >= limit or bits.max() >= sign | limit)

"""Casts between float types, bit for bit as torch rounds them. All NaNs become the same one.

Ordinary values go through numkong's vector instructions. It mishandles some NaNs, so a piece that
holds one, an infinity or a value near overflow goes through NumPy, which is ten times slower.
"""

from functools import cache
from typing import Literal

from streamvit.deferred import Buffer, np
from streamvit.dtypes import DType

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
QUIET_NAN = {
    DType.FLOAT16: 0x7E00,
    DType.BFLOAT16: 0x7FC0,
    DType.FLOAT32: 0x7FC0 << 16,
    DType.FLOAT64: 0x7FF8 << 48,
}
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
    """The bits of the least magnitude that needs care."""
    return _LARGEST.get((old, new), _INFINITY[old])


def _cast_by_vectors(bits: Buffer, old: DType, out: Buffer, new: DType) -> None:
    import numkong  # It imports NumPy.

    source, result = (
        numkong.from_pointer(buffer.ctypes.data, buffer.shape, _NAMES[dtype], owner=buffer)
        for buffer, dtype in [(bits, old), (out, new)]
    )
    numkong.astype(source, _NAMES[new], out=result)


@cache
def _vectors_are_exact(old: DType, new: DType) -> bool:
    """Each processor gets another kernel, and some instructions flush subnormals. So try it."""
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

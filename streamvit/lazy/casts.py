"""Casts between float types, bit for bit as torch rounds them. All NaNs become the same one."""

from functools import cache

import numpy as np

from streamvit.dtypes import DType
from streamvit.lazy.workspace import Buffer

# Elements at a time: few enough for the cache, and enough for threads to share the GIL.
_PIECE = 1 << 16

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


class CastOverflowError(Exception):
    """A finite value would become infinite."""

    def __init__(self, largest: float) -> None:
        self.largest = largest


def cast(bits: Buffer, old: DType, out: Buffer, new: DType) -> None:
    """Fill `out` from `bits`. Both are flat and contiguous, and of their dtype's carrier."""
    largest = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(bits), _PIECE):
            piece, result = bits[start : start + _PIECE], out[start : start + _PIECE]
            if old.size == 2:
                _table(old, new).take(piece, out=result, mode="wrap")
            else:
                _round(values_of(piece, old), result, new)
            if has_special_values(result, new):
                values = values_of(piece, old)
                result[np.isnan(values)] = QUIET_NAN[new]
                lost = values[np.isfinite(values) & np.isinf(values_of(result, new))]
                largest = max(largest, lost.min(initial=0), lost.max(initial=0), key=abs)
    if largest:
        raise CastOverflowError(float(largest))


@cache
def _table(old: DType, new: DType) -> Buffer:
    table = np.empty(1 << 16, new.carrier)
    _round(values_of(np.arange(1 << 16, dtype=np.uint16), old), table, new)
    return table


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
    # To nearest, ties to even. The carry would turn some NaNs into infinity or zero.
    bits = single.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    out[...] = rounded
    out[np.isnan(single)] = 0x7FC0


def has_special_values(bits: Buffer, dtype: DType) -> bool:
    """Is any value infinite or NaN? On integers this is 25 times faster than `isinf`."""
    sign = 1 << (8 * dtype.size - 1)
    infinity = _INFINITY[dtype]
    return bool(bits.view(f"i{dtype.size}").max() >= infinity or bits.max() >= sign | infinity)

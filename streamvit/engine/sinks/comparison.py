"""The sink that compares pairs of tensors, and measures how far their values lie apart."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from streamvit.engine.budget import Budget
from streamvit.engine.sinks import Sink, Slab
from streamvit.errors import DamagedError
from streamvit.io.workspace import Buffer
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.kernels import has_special_values, values_of
from streamvit.tensor.stored import read_together

_PIECE = 1 << 14  # Elements at a time, so that the temporaries fit in a thread's allowance.
_SKIMMED = 1 << 18  # Elements at a time, while the bits are equal.


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Values agree within `absolute + relative * |second|`. With neither, their bits must."""

    absolute: float = 0
    relative: float = 0


@dataclass(frozen=True, slots=True)
class Deviation:
    """How far two tensors are apart. The errors are over the places where both are finite."""

    differing: int = 0
    absolute: float = 0
    relative: float = 0
    nans: tuple[int, int] = (0, 0)
    infinities: tuple[int, int] = (0, 0)
    squared_error: float = 0  # This and the next are sums, which only `RoundingSink` takes.
    squares: float = 0  # Of the first side's values.

    def __add__(self, other: "Deviation") -> "Deviation":
        return Deviation(
            self.differing + other.differing,
            max(self.absolute, other.absolute),
            max(self.relative, other.relative),
            (self.nans[0] + other.nans[0], self.nans[1] + other.nans[1]),
            (self.infinities[0] + other.infinities[0], self.infinities[1] + other.infinities[1]),
            self.squared_error + other.squared_error,
            self.squares + other.squares,
        )


_NONE = Deviation()


class ComparisonSink(Sink[Deviation]):
    """Compares two sides that pair up by name and shape. Damage is a finding here."""

    def __init__(
        self,
        first: Sequence[Tensor],
        second: Sequence[Tensor],
        tolerance: Tolerance,
        budget: Budget,
    ) -> None:
        self.sides = first, second
        self.slab_size = budget.slab
        self.deviations = defaultdict[int, Deviation](Deviation)  # By the number of the pair.
        self.damage: set[str] = set()
        self._tolerance = tolerance
        self._unreadable: set[int] = set()

    def take(self, slab: Slab, memory: Buffer) -> Deviation:
        if slab.unit.number in self._unreadable:
            return Deviation()
        try:
            left, right = (bits.reshape(-1) for bits in slab.read(memory))
        except DamagedError as error:
            self._unreadable.add(slab.unit.number)
            self.on_damage(error)
            for reader in slab.readers if slab.turn else ():
                reader.drop_stream()
            return Deviation()
        first, second = slab.unit.tensors
        return self.measure(left, first.dtype, right, second.dtype)

    def measure(self, left: Buffer, first: DType, right: Buffer, second: DType) -> Deviation:
        return measure(left, first, right, second, self._tolerance)

    def take_together(self, slabs: Sequence[Slab], memory: Buffer) -> list[Deviation] | None:
        """Show that all these pairs are equal. None has them looked at one by one."""
        dtype, *others = {tensor.dtype for slab in slabs for tensor in slab.unit.tensors}
        sides = zip(*(slab.unit.tensors for slab in slabs), strict=True)
        with suppress(DamagedError):
            left, right = (
                None if others else read_together((each.array for each in side), half)
                for side, half in zip(sides, np.split(memory, 2), strict=True)
            )
            if left is not None and right is not None:
                bits = left.view(dtype.carrier), right.view(dtype.carrier)
                if _is_surely_finite(bits[0], dtype) and np.array_equal(*bits):
                    return [_NONE] * len(slabs)
        return None

    def record(self, slab: Slab, result: Deviation) -> None:
        if result is not _NONE:
            self.deviations[slab.unit.number] += result

    def on_damage(self, error: DamagedError) -> None:
        self.damage.add(str(error))


class RoundingSink(ComparisonSink):
    """Sums the squares of the errors, for two sides that may differ by their rounding."""

    def measure(self, left: Buffer, first: DType, right: Buffer, second: DType) -> Deviation:
        if first is second and np.array_equal(left, right):
            return _NONE
        error = squares = 0.0
        for piece in (np.s_[at : at + _PIECE] for at in range(0, len(left), _PIECE)):
            ours = _numbers(left[piece], first).astype(np.float64)
            with np.errstate(all="ignore"):
                apart = ours - _numbers(right[piece], second)
            if not (is_finite := np.isfinite(apart)).all():
                ours, apart = ours[is_finite], apart[is_finite]
            error, squares = error + np.square(apart).sum(), squares + np.square(ours).sum()
        return Deviation(squared_error=float(error), squares=float(squares))


def measure(
    first: Buffer, first_dtype: DType, second: Buffer, second_dtype: DType, tolerance: Tolerance
) -> Deviation:
    """Compare two buffers, which are flat and contiguous, and of their dtype's carrier."""
    total = _NONE
    is_alike = first_dtype is second_dtype
    for start in range(0, len(first), _SKIMMED):
        left, right = first[start : start + _SKIMMED], second[start : start + _SKIMMED]
        is_finite = _is_surely_finite(left, first_dtype) and _is_surely_finite(right, second_dtype)
        if is_alike and is_finite and np.array_equal(left, right):
            continue
        for piece in (np.s_[at : at + _PIECE] for at in range(0, len(left), _PIECE)):
            numbers = _numbers(left[piece], first_dtype), _numbers(right[piece], second_dtype)
            with np.errstate(all="ignore"):
                found = (_of_finite if is_finite else _of_any)(*numbers, tolerance)
            if is_alike and tolerance == Tolerance():
                found = replace(found, differing=_count(left[piece] != right[piece]))
            total += found
    return total


def _is_surely_finite(bits: Buffer, dtype: DType) -> bool:
    if dtype in CASTABLE:
        return not has_special_values(bits, dtype)
    return not dtype.startswith(("float", "complex"))


def _numbers(bits: Buffer, dtype: DType) -> Buffer:
    if dtype.is_float8 or dtype is DType.FLOAT16:
        return bits.view(dtype.to_numpy()).astype(np.float32)
    return bits if dtype is DType.BOOL else values_of(bits, dtype)


def _of_any(first: Buffer, second: Buffer, tolerance: Tolerance) -> Deviation:
    nans = np.isnan(first), np.isnan(second)
    finite = np.isfinite(first) & np.isfinite(second)
    return _of_finite(first[finite], second[finite], tolerance) + Deviation(
        differing=_count((first != second) & ~finite & ~(nans[0] & nans[1])),
        nans=(_count(nans[0]), _count(nans[1])),
        infinities=(_count(np.isinf(first)), _count(np.isinf(second))),
    )


def _of_finite(first: Buffer, second: Buffer, tolerance: Tolerance) -> Deviation:
    # float64 cannot tell all 64-bit integers apart.
    has_long = any(each.dtype.kind in "iu" and each.itemsize == 8 for each in (first, second))
    wide = np.result_type(first, second, np.longdouble if has_long else np.float64)
    left, right = first.astype(wide), second.astype(wide)
    error, size = np.abs(left - right), np.abs(right)
    if tolerance == Tolerance():
        differing = (first != second) | (error > 0)
    else:
        differing = error > tolerance.absolute + tolerance.relative * size
    # Against the larger of the two, so that it is defined where one is zero.
    relative = np.fmax.reduce(error / np.maximum(np.abs(left), size), initial=0)
    # The error of two huge values may overflow, and JSON has no infinity.
    absolute = min(error.max(initial=0), sys.float_info.max)
    return Deviation(_count(differing), float(absolute), float(min(relative, 2)))


def _count(flags: Buffer) -> int:
    return int(np.count_nonzero(flags))

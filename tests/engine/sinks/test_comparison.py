import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from streamvit.engine.sinks.comparison import Tolerance, measure
from streamvit.tensor.dtypes import DType


def measured(first, second, tolerance):
    one, other = DType(first.dtype.name), DType(second.dtype.name)
    return measure(first.view(one.carrier), one, second.view(other.carrier), other, tolerance)


@pytest.mark.parametrize("dtype", DType)
def test_every_flipped_bit_is_found(dtype):
    for fill in (0, 0x7F, 0xFF):  # Zeros, NaNs and the largest integers among them.
        first = np.full(3 * dtype.size, fill, np.uint8)
        for bit in range(8 * dtype.size):
            second = first.copy()
            second[dtype.size + bit // 8] ^= 1 << bit % 8
            bits = first.view(dtype.carrier), second.view(dtype.carrier)
            assert measure(bits[0], dtype, bits[1], dtype, Tolerance()).differing == 1
            assert measure(bits[1], dtype, bits[1], dtype, Tolerance()).differing == 0


@given(arrays("f4", 9), arrays(st.sampled_from(["f2", "f4", "i4"]), 9), st.floats(1e-9, 9))
def test_tolerances_are_numpys(first, second, amount):
    with np.errstate(all="ignore"):
        wide = first.astype("f8"), second.astype("f8")
    found = measured(first, second, Tolerance(amount, amount / 9))
    assert found.differing == (~np.isclose(*wide, amount / 9, amount, equal_nan=True)).sum()
    assert found.nans == (np.isnan(first).sum(), np.isnan(second).sum())


def test_a_difference_far_into_a_long_run():
    first = np.ones(1_000_000, "f4")
    second = first.copy()
    second[[700_001, 999_999]] = 4, np.inf
    found = measured(first, second, Tolerance())
    assert (found.differing, found.absolute, found.relative) == (2, 3, 0.75)
    assert found.infinities == (0, 1)

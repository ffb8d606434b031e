"""Element types, under the names that torch and NumPy share."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Self

import numpy as np


class DType(StrEnum):
    """A string such as "bfloat16" that also knows its size in bytes."""

    size: int

    def __new__(cls, name: str, size: int) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.size = size
        return member

    def __repr__(self) -> str:
        return repr(self.value)

    BOOL = "bool", 1
    INT8 = "int8", 1
    INT16 = "int16", 2
    INT32 = "int32", 4
    INT64 = "int64", 8
    UINT8 = "uint8", 1
    UINT16 = "uint16", 2
    UINT32 = "uint32", 4
    UINT64 = "uint64", 8
    FLOAT16 = "float16", 2
    BFLOAT16 = "bfloat16", 2
    FLOAT32 = "float32", 4
    FLOAT64 = "float64", 8
    COMPLEX64 = "complex64", 8
    COMPLEX128 = "complex128", 16
    FLOAT8_E4M3FN = "float8_e4m3fn", 1
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz", 1
    FLOAT8_E5M2 = "float8_e5m2", 1
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz", 1
    FLOAT8_E8M0FNU = "float8_e8m0fnu", 1

    @property
    def carrier(self) -> np.dtype[Any]:
        """The plain type that moves these bits unchanged, with no need for ml_dtypes."""
        return np.dtype(f"<u{self.size}" if self.size <= 8 else f"V{self.size}")

    @property
    def is_float8(self) -> bool:
        return self.startswith("float8")

    @property
    def is_in_numpy(self) -> bool:
        return not (self.is_float8 or self is DType.BFLOAT16)

    def to_numpy(self) -> np.dtype[Any]:
        if self.is_in_numpy:
            return np.dtype(self.value)
        import ml_dtypes  # Its import takes a second.

        scalar: type[np.generic] = getattr(ml_dtypes, self.value)
        return np.dtype(scalar)


CASTABLE = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
FLOAT8 = tuple(dtype for dtype in DType if dtype.is_float8)
BY_NAME = {dtype.value: dtype for dtype in DType}


def commonest_float(dtypes: Iterable[DType]) -> DType:
    counts = Counter(dtype for dtype in dtypes if dtype in CASTABLE)
    return max(counts, key=counts.__getitem__, default=DType.FLOAT32)

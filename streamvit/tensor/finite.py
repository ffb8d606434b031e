"""Refuse weights that cannot be quantized. One such value would spoil all that share its scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from streamvit.errors import DamagedError, Error
from streamvit.io.workspace import Buffer
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.computed import Computed, Kernel
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.kernels import has_special_values
from streamvit.tensor.operations import Operations, Values

_BEYOND_FLOAT16 = 65520


def check_finite(values: Buffer, name: str, dtype: DType = DType.FLOAT32) -> None:
    if has_special_values(values.reshape(-1).view(dtype.carrier), dtype):
        raise DamagedError(
            f"{name!r} holds a NaN or an infinity, which cannot be quantized. The training may "
            "have diverged: take an earlier checkpoint, or leave --quantize out."
        )


def check_scales(scales: Buffer, name: str) -> None:
    if np.abs(scales).max() >= _BEYOND_FLOAT16:
        raise Error(
            f"{name!r} holds values too large for a scale of float16. Leave --quantize out."
        )


def checked(tensor: Tensor) -> Tensor:
    """The same values, which are refused as they are read unless they are all finite."""
    if tensor.dtype not in CASTABLE or not tensor.shape:
        return tensor
    return replace(tensor, array=Computed.by(_Checked(tensor.array, tensor.origin)))


@dataclass(frozen=True)
class _Checked(Kernel):
    operation: ClassVar[str] = "check finite"

    values: Array
    name: str

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def inputs(self, box: Box) -> Sequence[Array]:
        return [self.values.crop(box)]

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        check_finite(xp.download(values[0]), self.name, self.dtype)
        return values[0]

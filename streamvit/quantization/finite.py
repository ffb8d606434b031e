"""Refuse weights that cannot be quantized. One such value would spoil all that share its scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamvit.errors import DamagedError
from streamvit.io.workspace import Buffer
from streamvit.tensor import Tensor
from streamvit.tensor.boxes import Box
from streamvit.tensor.computed import ByRuns, Computed
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.kernels import has_special_values
from streamvit.tensor.operations import Operations, Values


def check_finite(values: Buffer, name: str, dtype: DType = DType.FLOAT32) -> None:
    if has_special_values(values.reshape(-1).view(dtype.carrier), dtype):
        raise DamagedError(
            f"{name!r} holds a NaN or an infinity, which cannot be quantized. The training may "
            "have diverged: take an earlier checkpoint, or leave --quantize out."
        )


def checked(tensor: Tensor) -> Tensor:
    """Return the same values, which are refused as they are read unless they are all finite."""
    if tensor.dtype not in CASTABLE or not tensor.shape:
        return tensor
    return replace(tensor, array=Computed.by(_Checked(tensor.array, tensor.origin)))


@dataclass(frozen=True)
class _Checked(ByRuns):
    name: str

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        check_finite(xp.download(values[0]), self.name, self.dtype)
        return values[0]

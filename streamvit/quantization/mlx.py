"""Floats to MLX's groups, bit for bit as it makes them on a CPU: a value is code * scale + bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from streamvit.errors import Error
from streamvit.io.workspace import Buffer
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.computed import Computed, Kernel
from streamvit.tensor.dtypes import DType
from streamvit.tensor.finite import check_finite
from streamvit.tensor.kernels import values_of
from streamvit.tensor.operations import Operations, Values

TYPES = {"q4": 4, "q8": 8}  # What --quantize takes, with the bits of each.
GROUP = 64

_LEAST_STEP = np.float32(1e-7)
_LARGEST = 1e31  # Divided by that step, it is still a float32.


def quantized(tensor: Tensor, bits: int) -> list[Tensor]:
    """A layer's `weight`, `scales` and `biases`. Its rows must be whole groups."""
    stem, given = tensor.name.removesuffix("weight"), (tensor.array, bits, tensor.origin)
    arrays = {
        "weight": Computed.by(_Codes(*given)),
        "scales": as_type(Computed.by(_Scales(*given)), tensor.dtype),
        "biases": as_type(Computed.by(_Biases(*given)), tensor.dtype),
    }
    return [
        replace(tensor.altered(array, f"quantized to {bits} bits"), name=stem + ending)
        for ending, array in arrays.items()
    ]


@dataclass(frozen=True)
class _OfGroups(Kernel):
    """The three tensors lie apart in a file, so each finds the groups' ranges for itself."""

    piece: ClassVar[int] = 1 << 13

    values: Array
    bits: int
    name: str

    @property
    def span(self) -> int:
        """The values that one element of the result stands for."""
        return GROUP

    @property
    def shape(self) -> Shape:
        *rows, columns = self.values.shape
        return (*rows, columns // self.span)

    def inputs(self, box: Box) -> Sequence[Array]:
        columns = range(box[-1].start * self.span, box[-1].stop * self.span)
        return [self.values.crop((*box[:-1], columns))]

    def scales_and_biases(self, values: Values, xp: Operations) -> tuple[Buffer, Buffer]:
        """The end of the range that is further from zero is exact, and so is zero itself."""
        lowest, highest = self._ranges(values, xp)
        steps = np.maximum((highest - lowest) / np.float32(2**self.bits - 1), _LEAST_STEP)
        is_rising = np.abs(lowest) > np.abs(highest)
        edges, scales = np.where(is_rising, lowest, highest), np.where(is_rising, steps, -steps)
        if not np.abs(edges).max() <= _LARGEST:
            check_finite(edges, self.name)
            raise Error(f"{self.name!r} holds values too large to quantize. Leave --quantize out.")
        counts = np.rint(edges / scales)
        return np.where(counts, edges / counts, scales), np.where(counts, edges, np.float32(0))

    def _ranges(self, values: Values, xp: Operations) -> tuple[Buffer, Buffer]:
        """Found on the bits, which need no cast and compare faster.

        The largest as unsigned is the lowest negative, and as signed the highest positive.
        """
        dtype = self.values.dtype
        groups = values.reshape(-1, GROUP)
        signed = groups.view(getattr(xp, f"int{8 * dtype.size}"))
        lowest = xp.of_each_row("maximum", groups.view(getattr(xp, dtype.carrier.name)))
        highest = xp.of_each_row("maximum", signed).view(dtype.carrier)
        # With one sign alone, both are the furthest from zero.
        alike = np.flatnonzero(lowest == highest)
        lowest[alike] = xp.download(signed[xp.upload(alike)]).min(axis=1).view(dtype.carrier)
        one, other = (values_of(each, dtype).astype(np.float32) for each in (lowest, highest))
        return np.minimum(one, other), np.maximum(one, other)


@dataclass(frozen=True)
class _Scales(_OfGroups):
    operation: ClassVar[str] = "affine scales"

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        scales, _ = self.scales_and_biases(values[0], xp)
        return xp.upload(scales).reshape(*values[0].shape[:-1], -1)


@dataclass(frozen=True)
class _Biases(_OfGroups):
    operation: ClassVar[str] = "affine biases"

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        _, biases = self.scales_and_biases(values[0], xp)
        return xp.upload(biases).reshape(*values[0].shape[:-1], -1)


@dataclass(frozen=True)
class _Codes(_OfGroups):
    """Packed into words, with the first in the lowest bits."""

    operation: ClassVar[str] = "affine codes"
    piece: ClassVar[int] = 1 << 15

    @property
    def span(self) -> int:
        return 32 // self.bits

    @property
    def dtype(self) -> DType:
        return DType.UINT32

    @property
    def grain(self) -> Shape:
        return (*super().grain[1:], GROUP // self.span)

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        scales, biases = map(xp.upload, self.scales_and_biases(values[0], xp))
        groups = xp.in_float32(values[0], self.values.dtype).reshape(-1, GROUP)
        groups -= biases[:, None]
        groups /= scales[:, None]
        xp.clip(xp.round(groups, out=groups), 0, 2**self.bits - 1, out=groups)
        codes = xp.astype(groups, xp.uint8)
        if self.bits == 4:
            pairs = codes.view(xp.int16)
            codes = xp.astype(pairs | pairs >> 4, xp.uint8)
        return codes.view(xp.uint32).reshape(*values[0].shape[:-1], -1)

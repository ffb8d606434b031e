"""Floats to ggml's blocks, byte for byte as llama.cpp makes them, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from streamvit.io.workspace import Buffer
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, recast
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.computed import Computed, Kernel
from streamvit.tensor.dtypes import DType
from streamvit.tensor.finite import check_finite, check_scales
from streamvit.tensor.ggml import BlockType
from streamvit.tensor.ggml.library import Library
from streamvit.tensor.operations import Operations, Values

_UNDER_A_HALF = 0x3EFF_FFFF  # Added with the value's sign, it makes truncation round halves away.
_SIGN = -(1 << 31)


def quantised(tensor: Tensor, type: BlockType, library: Library | None) -> Tensor:
    """Its rows must be whole blocks. The library is for the types that are not in `OWN_TYPES`."""
    kernel = _Quantised(recast(tensor.array, DType.FLOAT32), type, tensor.origin, library)
    return replace(tensor.altered(Computed.by(kernel), f"quantised to {type.name}"), blocks=type)


def dequantised(tensor: Tensor) -> Tensor:
    """In float32, if it is of blocks."""
    if tensor.blocks is None:
        return tensor
    array = Computed.by(_Dequantised(tensor.array, tensor.blocks))
    return replace(tensor.altered(array, f"dequantised from {tensor.blocks.name}"), blocks=None)


@dataclass(frozen=True)
class _Quantised(Kernel):
    operation: ClassVar[str] = "to ggml"
    piece: ClassVar[int] = 1 << 17

    values: Array
    type: BlockType
    name: str
    library: Library | None = field(metadata={"digested": False})

    @property
    def shape(self) -> Shape:
        return self.type.shape_of_bytes(self.values.shape)

    @property
    def dtype(self) -> DType:
        return DType.UINT8

    @property
    def grain(self) -> Shape:
        return (*super().grain[1:], self.type.size)

    def inputs(self, box: Box) -> Sequence[Array]:
        return [self.values.crop(_stretched(box, self.type.size, self.type.values))]

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        blocks = values[0].reshape(-1, self.type.values)
        if own := OWN_TYPES.get(self.type.name):
            out = own(blocks, self.name, xp)
        else:
            assert self.library
            blocks = xp.download(blocks)
            check_finite(blocks, self.name)
            check_scales(np.array([blocks.max(), blocks.min()]) / 16, self.name)
            out = self.library.quantise(blocks, self.type)
        return xp.upload(out).reshape(*values[0].shape[:-1], -1)


def _stretched(box: Box, old: int, new: int) -> Box:
    return (*box[:-1], range(box[-1].start // old * new, box[-1].stop // old * new))


def _q8_0(blocks: Values, name: str, xp: Operations) -> Buffer:
    scratch = xp.abs(blocks)
    scales = xp.of_each_row("maximum", scratch) / np.float32(127)
    out = _with_scales(scales, 34, name)
    blocks *= xp.upload(_inverses(scales))
    bits = scratch.view(xp.int32)
    xp.bitwise_and(blocks.view(xp.int32), _SIGN, out=bits)
    bits |= _UNDER_A_HALF
    blocks += scratch
    out[:, 2:].view("V32")[...] = xp.download(xp.astype(blocks, xp.int8)).view("V32")
    return out


def _q4_0(blocks: Values, name: str, xp: Operations) -> Buffer:
    highest, lowest = xp.of_each_row("maximum", blocks), xp.of_each_row("minimum", blocks)
    extremes = np.where(highest >= -lowest, highest, lowest) + np.float32(0)  # Never -0.
    # Of two that differ only in their sign, the first counts.
    tied = np.flatnonzero((highest == -lowest) & (highest != 0))
    rows = xp.download(blocks[xp.upload(tied)])
    extremes[tied] = rows[np.arange(len(tied)), np.abs(rows).argmax(axis=1)]
    scales = extremes / np.float32(-8)
    out = _with_scales(scales, 18, name)
    blocks *= xp.upload(_inverses(scales))
    blocks += 8.5
    codes = xp.astype(xp.clip(blocks, None, 15, out=blocks), xp.uint8).view(xp.int64)
    halves = xp.empty((len(codes), 2), xp.int64)
    for half in range(2):
        halves[:, half] = codes[:, half] | codes[:, half + 2] << 4
    out[:, 2:].view("V16")[...] = xp.download(halves).view("V16")
    return out


def _with_scales(scales: Buffer, size: int, name: str) -> Buffer:
    check_finite(scales, name)
    check_scales(scales, name)
    out = np.empty((len(scales), size), np.uint8)
    out.view(np.float16)[:, 0] = scales
    return out


def _inverses(scales: Buffer) -> Buffer:
    inverses = np.float32(1) / scales
    inverses[np.isinf(inverses)] = 0
    return inverses[:, None]


OWN_TYPES = {"q8_0": _q8_0, "q4_0": _q4_0}


@dataclass(frozen=True)
class _Dequantised(Kernel):
    operation: ClassVar[str] = "from ggml"
    piece: ClassVar[int] = 1 << 17

    blocks: Array
    type: BlockType

    @property
    def shape(self) -> Shape:
        return self.type.shape_of_values(self.blocks.shape)

    @property
    def grain(self) -> Shape:
        return (*super().grain[1:], self.type.values)

    def inputs(self, box: Box) -> Sequence[Array]:
        return [self.blocks.crop(_stretched(box, self.type.values, self.type.size))]

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        import gguf  # Its import takes 8 MiB.

        # It takes a few rows at a time, so one long row is the quickest.
        flat = gguf.dequantize(
            xp.download(values[0]).reshape(1, -1), gguf.GGMLQuantizationType(self.type.number)
        )
        return xp.upload(flat).reshape(*values[0].shape[:-1], -1)

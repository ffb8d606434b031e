"""Floats to ggml's blocks, byte for byte as llama.cpp makes them, and back.

The two types that need no library follow quantize_row_q8_0_ref and quantize_row_q4_0_ref, in its
ggml/src/ggml-quants.c.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from streamvit.errors import Error
from streamvit.io.workspace import Buffer
from streamvit.quantization.finite import check_finite
from streamvit.quantization.ggml.library import Library
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Cast, recast
from streamvit.tensor.block_types import BlockType
from streamvit.tensor.boxes import Box
from streamvit.tensor.computed import ByRuns, Computed
from streamvit.tensor.dtypes import DType
from streamvit.tensor.kernels import cast, values_of
from streamvit.tensor.operations import Operations, Values

_HALVES = (DType.FLOAT16, DType.BFLOAT16)
_BEYOND_FLOAT16 = 65520
_CACHED = 1 << 12  # The blocks that stay in the cache as float32, from one step to the next.


def quantized(tensor: Tensor, type: BlockType, library: Library | None) -> Tensor:
    """Quantize rows of whole blocks. The library is for the types that are not in `OWN_TYPES`."""
    values = recast(tensor.array, DType.FLOAT32)
    if isinstance(values, Cast) and values.array.dtype in _HALVES:
        values = values.array  # Their extremes are found sooner in 16 bits.
    kernel = _Quantized(
        values, type, tensor.origin, library, taken=type.values, made=type.size, made_as=DType.UINT8
    )
    return replace(tensor.altered(Computed.by(kernel), f"quantized to {type.name}"), blocks=type)


def dequantized(tensor: Tensor) -> Tensor:
    """Decode a tensor of blocks to float32. Any other stays as it is."""
    if not (type := tensor.blocks):
        return tensor
    kernel = _Decoded(tensor.array, type, taken=type.size, made=type.values, made_as=DType.FLOAT32)
    return replace(
        tensor.altered(Computed.by(kernel), f"dequantized from {type.name}"), blocks=None
    )


@dataclass(frozen=True)
class _Quantized(ByRuns):
    piece: ClassVar[int] = 1 << 19

    type: BlockType
    name: str
    library: Library | None = field(metadata={"digested": False, "tool": True})

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        blocks, dtype = values[0].reshape(-1, self.type.values), self.values.dtype
        if own := OWN_TYPES.get(self.type.name):
            out = own(blocks, dtype, self.name, xp)
        else:
            assert self.library
            blocks = xp.download(xp.in_float32(blocks, dtype))
            _check_scales(np.array([blocks.max(), blocks.min()]) / 16, self.name)
            out = self.library.quantize(blocks, self.type)
        return xp.upload(out).reshape(*values[0].shape[:-1], -1)


def _q8_0(blocks: Values, dtype: DType, name: str, xp: Operations) -> Buffer:
    # Without their signs, floats have the order of their bits.
    signed = getattr(xp, f"int{8 * dtype.size}")
    largest = xp.of_each_row("maximum", blocks.view(signed) & xp.iinfo(signed).max)
    scales = values_of(largest.view(dtype.carrier), dtype).astype(np.float32) / np.float32(127)
    out, inverses = _with_scales(scales, 34, name), xp.upload(_inverses(scales))
    for start in range(0, len(blocks), _CACHED):
        some = slice(start, start + _CACHED)
        codes = xp.in_float32(blocks[some], dtype)
        codes *= inverses[some]
        bits = codes.view(xp.int32)
        bits |= 1  # A half is now a little more, and so is rounded away from zero.
        codes = xp.astype(xp.round(codes, out=codes), xp.int8)
        out[some, 2:].view("V32")[...] = xp.download(codes).view("V32")
    return out


def _q4_0(blocks: Values, dtype: DType, name: str, xp: Operations) -> Buffer:
    blocks = xp.in_float32(blocks, dtype)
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
    _check_scales(scales, name)
    out = np.empty((len(scales), size), np.uint8)
    halves = np.empty(len(scales), np.uint16)
    cast(scales.view(np.uint32), DType.FLOAT32, halves, DType.FLOAT16)
    out.view(np.uint16)[:, 0] = halves
    return out


def _check_scales(scales: Buffer, name: str) -> None:
    check_finite(scales, name)
    if np.abs(scales).max() >= _BEYOND_FLOAT16:
        raise Error(
            f"{name!r} holds values too large for a scale of float16. Leave --quantize out."
        )


def _inverses(scales: Buffer) -> Buffer:
    inverses = np.float32(1) / scales
    inverses[np.isinf(inverses)] = 0
    return inverses[:, None]


OWN_TYPES = {"q8_0": _q8_0, "q4_0": _q4_0}


@dataclass(frozen=True)
class _Decoded(ByRuns):
    piece: ClassVar[int] = 1 << 17

    type: BlockType

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        blocks = xp.download(values[0])
        if levels := _LEVELS.get(self.type.name):
            flat = _from_levels(blocks.reshape(-1, self.type.size), levels)
        else:
            import gguf  # Its import takes 8 MiB.

            # It takes a few rows at a time, so one long row is the quickest.
            kind = gguf.GGMLQuantizationType(self.type.number)
            flat = gguf.dequantize(blocks.reshape(1, -1), kind)
        return xp.upload(flat).reshape(*values[0].shape[:-1], -1)


# The types that gguf's library cannot read, with what each code stands for.
_LEVELS = {"q1_0": (-1, 1), "q2_0": (-1, 0, 1, 2)}


def _from_levels(blocks: Buffer, levels: Sequence[int]) -> Buffer:
    """Decode blocks that have a float16 scale, and then their codes from the lowest bits up."""
    shifts = np.arange(0, 8, len(levels).bit_length() - 1, dtype=np.uint8)
    codes = blocks[:, 2:, None] >> shifts & len(levels) - 1
    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
    values: Buffer = np.array(levels, np.float32)[codes.reshape(len(blocks), -1)] * scales
    return values

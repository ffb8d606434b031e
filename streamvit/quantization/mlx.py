"""MLX's affine mode, in which a value is code * scale + bias, with those two for each group.

The groups are made bit for bit as MLX makes them on a CPU.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs import Config, model_types
from streamvit.errors import Error, listing
from streamvit.io.workspace import Buffer
from streamvit.ledger import Ledger
from streamvit.quantization import Job, Layer, Scheme, by_ending, finite, model_layers, unpacking
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.boxes import Box, Shape, grid_of
from streamvit.tensor.computed import ByRuns, Computed
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.kernels import values_of
from streamvit.tensor.operations import Operations, Values

_BITS, _SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)  # Those that MLX has.
_GROUP = 64  # The size that is written.
# As mlx-lm's models/qwen3_moe.py has it. Mixtral's router is as any other layer.
_ROUTER, _ROUTER_BITS = ".mlp.gate", 8
_LEAST_STEP = np.float32(1e-7)
_LARGEST = 1e31  # Divided by that step, it is still a float32.


def _dequantize(layer: Layer) -> Array:
    words = layer.take("weight", [DType.UINT32])
    own = layer.settings.get(layer.name.removesuffix(".weight"))
    stated = own if isinstance(own, dict) else layer.settings
    # What a layer's own entry leaves open is MLX's default, and not the config's.
    bits, size = stated.get("bits") or 4, stated.get("group_size") or 64
    is_valid = unpacking.is_pair_of_sizes([bits, size]) and bits <= 8 and size in _SIZES
    if not (words.shape and is_valid):
        raise layer.damaged(f"it cannot have {bits!r:.20} bits in groups of {size!r:.20}")
    *rows, length = words.shape
    count, block = length * 32 // bits, (*(1 for _ in rows), size)
    scales = unpacking.as_floats(layer.take("scales", CASTABLE, grid_of((*rows, count), block)))
    biases = unpacking.as_floats(layer.take("biases", CASTABLE, scales.shape))
    values = unpacking.integers(words, len(rows), bits, count)
    return unpacking.by_blocks(unpacking.scaled(values, scales, block), "add", biases, block)


def _with_each_layer(source: Checkpoint, settings: Config, ledger: Ledger) -> Config:
    """Add an entry to the settings for each layer that lacks one and departs from the default.

    The tensors show only the product of the bits and the group size. infer_quant_config, in
    mlx-lm's utils.py, works both out from the width of the layer's input.
    """
    tensors = {tensor.name: tensor for tensor in source.tensors}
    language, entries = model_layers.language_of(source.side_files.config), {}
    usual = settings.get("bits"), settings.get("group_size")
    in_doubt = []
    for layer in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
        if layer in settings or f"{layer}.weight" not in tensors:
            continue
        packings = _packings(tensors[f"{layer}.weight"].shape, tensors[f"{layer}.scales"].shape)
        expected = packings.get(model_layers.input_width(layer, tensors, language))
        found = expected or (next(iter(packings.values())) if len(packings) == 1 else usual)
        if found != usual:
            entries[layer] = dict(zip(("bits", "group_size"), found, strict=True))
            in_doubt += [layer] * (usual in packings.values())
    if in_doubt and not model_types.definition_of(language):
        ledger.doubt(
            "quantizer-setting",
            f"The config of {source.name} has no entry for {listing(in_doubt, 3)}, and streamvit "
            "does not know this architecture. It would take the bits that fit the usual width of "
            "such a layer, which are not the config's default. Give each its bits and group_size "
            "in the config's quantization.",
        )
    return {**settings, **entries}


def _packings(words: Shape, scales: Shape) -> dict[int, tuple[int, int]]:
    """List the bits and group sizes that fit a layer's shapes, by the input width of each."""
    return {
        scales[-1] * size: (bits, size)
        for bits in _BITS
        for size in _SIZES
        if words and scales and 0 < scales[-1] * size * bits == words[-1] * 32
    }


def _quantize(bits: int, tensors: Iterable[Tensor], job: Job) -> Iterator[Tensor]:
    for tensor in tensors:
        if not job.wants(tensor):
            yield finite.checked(tensor)
        elif tensor.shape[-1] % _GROUP:
            job.ledger.note(f"Matrices whose rows are no multiple of {_GROUP} stay in floats.")
            yield finite.checked(tensor)
        else:
            is_router = tensor.name.endswith(f"{_ROUTER}.weight")
            yield from quantized(tensor, _ROUTER_BITS if is_router else bits)


def _config(bits: int, tensors: Sequence[Tensor]) -> Config:
    scales = (tensor.name for tensor in tensors if f"{_ROUTER}.scales" in tensor.name)
    router = {"group_size": _GROUP, "bits": _ROUTER_BITS}
    own = {name.removesuffix(".scales"): router for name in scales}
    settings = {"group_size": _GROUP, "bits": bits, "mode": "affine", **own}
    return {"quantization": settings, "quantization_config": settings}


def quantized(tensor: Tensor, bits: int) -> list[Tensor]:
    """Make a layer's `weight`, `scales` and `biases` from rows of whole groups."""
    stem, given = tensor.name.removesuffix("weight"), (tensor.array, bits, tensor.origin)
    codes = _Codes(*given, taken=_GROUP, made=_GROUP * bits // 32, made_as=DType.UINT32)
    arrays: dict[str, Array] = {"weight": Computed.by(codes)}
    for which, ending in enumerate(["scales", "biases"]):
        kernel = _ScalesOrBiases(*given, which, taken=_GROUP, made_as=DType.FLOAT32)
        arrays[ending] = as_type(Computed.by(kernel), tensor.dtype)
    return [
        replace(tensor.altered(array, f"quantized to {bits} bits"), name=stem + ending)
        for ending, array in arrays.items()
    ]


@dataclass(frozen=True)
class _OfGroups(ByRuns):
    """A kernel that finds the groups' ranges for itself, as the three tensors lie apart."""

    bits: int
    name: str

    def scales_and_biases(self, values: Values, xp: Operations) -> tuple[Buffer, Buffer]:
        """Choose both so that zero is exact, and so is the end of the range further from it."""
        lowest, highest = self._ranges(values, xp)
        steps = np.maximum((highest - lowest) / np.float32(2**self.bits - 1), _LEAST_STEP)
        is_rising = np.abs(lowest) > np.abs(highest)
        edges, scales = np.where(is_rising, lowest, highest), np.where(is_rising, steps, -steps)
        if not np.abs(edges).max() <= _LARGEST:
            finite.check_finite(edges, self.name)
            raise Error(f"{self.name!r} holds values too large to quantize. Leave --quantize out.")
        counts = np.rint(edges / scales)
        return np.where(counts, edges / counts, scales), np.where(counts, edges, np.float32(0))

    def _ranges(self, values: Values, xp: Operations) -> tuple[Buffer, Buffer]:
        """Find each group's extremes on the bits, which need no cast and compare faster.

        The largest as unsigned is the lowest negative, and as signed the highest positive.
        """
        dtype = self.values.dtype
        groups = values.reshape(-1, _GROUP)
        signed = groups.view(getattr(xp, f"int{8 * dtype.size}"))
        lowest = xp.of_each_row("maximum", groups.view(getattr(xp, dtype.carrier.name)))
        highest = xp.of_each_row("maximum", signed).view(dtype.carrier)
        # With one sign alone, both are the furthest from zero.
        alike = np.flatnonzero(lowest == highest)
        lowest[alike] = xp.download(signed[xp.upload(alike)]).min(axis=1).view(dtype.carrier)
        one, other = (values_of(each, dtype).astype(np.float32) for each in (lowest, highest))
        return np.minimum(one, other), np.maximum(one, other)


@dataclass(frozen=True)
class _ScalesOrBiases(_OfGroups):
    piece: ClassVar[int] = 1 << 13

    which: int

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        found = self.scales_and_biases(values[0], xp)[self.which]
        return xp.upload(found).reshape(*values[0].shape[:-1], -1)


@dataclass(frozen=True)
class _Codes(_OfGroups):
    """The codes, packed into words with the first in the lowest bits."""

    piece: ClassVar[int] = 1 << 15

    def compute(self, box: Box, values: Sequence[Values], xp: Operations) -> Values:
        scales, biases = map(xp.upload, self.scales_and_biases(values[0], xp))
        groups = xp.in_float32(values[0], self.values.dtype).reshape(-1, _GROUP)
        groups -= biases[:, None]
        groups /= scales[:, None]
        xp.clip(xp.round(groups, out=groups), 0, 2**self.bits - 1, out=groups)
        codes = xp.astype(groups, xp.uint8)
        if self.bits == 4:
            pairs = codes.view(xp.int16)
            codes = xp.astype(pairs | pairs >> 4, xp.uint8)
        return codes.view(xp.uint32).reshape(*values[0].shape[:-1], -1)


SCHEME = Scheme("MLX", by_ending(r"(?<![^.])scales"), _dequantize, _with_each_layer)
WRITTEN = {
    f"q{bits}": replace(
        SCHEME, quantize=partial(_quantize, bits), config=partial(_config, bits), bits=bits
    )
    for bits in (4, 8)
}

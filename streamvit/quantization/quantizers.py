"""How each quantizer stores a weight, and so how to get it back in float32."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from streamvit.errors import DamagedError, Error
from streamvit.formats.common.headers import is_count
from streamvit.quantization.unpacking import as_floats, by_blocks, looked_up, unpacked
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Shape, grid_of
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.in_memory import filled, held

Settings = Mapping[str, Any]

_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_FLOAT4 = held(np.outer([1.0, -1.0], _MAGNITUDES).astype(np.float32).ravel())
_POWERS_OF_TWO = held(np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32))
_FLOAT8 = [dtype for dtype in DType if dtype.is_float8]
_SCALES = [*CASTABLE, *_FLOAT8, DType.UINT8]
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_LONGEST_STATE = 4096
# By the bits, what GPTQModel subtracts from the words of zero points, in turn. It is 1 in each
# field, but for 3 bits.
_SUBTRACTED = {
    2: (0x55555555,),
    3: (0x24924924, 0x92492492, 0x49249249),
    4: (0x11111111,),
    8: (0x01010101,),
}
_THREE_BITS_BY_FIELD = (6, 1)  # From this version of GPTQModel on.
_MLX_BITS, _MLX_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)


@dataclass(frozen=True)
class Parts:
    """The tensors whose names start with one stem. Those that are asked for count as used."""

    stem: str
    tensors: Mapping[str, Tensor]  # All of the source's.
    used: list[Tensor] = field(default_factory=list)  # The codes come first.

    def has(self, ending: str) -> bool:
        return self.stem + ending in self.tensors

    def take(self, ending: str, dtypes: Sequence[DType], shape: Shape | int | None = None) -> Array:
        """`shape` may be only the number of axes."""
        if not self.has(ending):
            raise self.damaged(f"{self.stem + ending!r} is missing")
        tensor = self.tensors[self.stem + ending]
        fits = shape in (None, tensor.shape, len(tensor.shape)) and 0 not in tensor.shape
        if tensor.dtype not in dtypes or not fits:
            raise self.damaged(f"{tensor.name!r} cannot be {tensor.dtype} {list(tensor.shape)}")
        self.used.append(tensor)
        return tensor.array

    def read(self, ending: str, dtypes: Sequence[DType]) -> Any:
        """The values of a small tensor that describes the others."""
        if prod(self.take(ending, dtypes).shape) > _LONGEST_STATE:
            raise self.damaged(f"{self.stem + ending!r} is too long")
        return self.used[-1].numpy()

    def damaged(self, fault: str) -> Error:
        return DamagedError(
            f"Cannot dequantize {self.stem.removesuffix('.')!r}: {fault}. Check that the "
            "checkpoint is complete, and that the quantization_config in its config is its own."
        )


@dataclass(frozen=True)
class Scheme:
    name: str
    telling: str  # A pattern for the end of one name of each weight. What comes before is the stem.
    restore: Callable[[Parts, Settings], Array]
    ending: str = "weight"  # Of the weight's name, after the stem.

    def stem_of(self, name: str) -> str | None:
        found = re.search(rf"{self.telling}\Z", name)
        return name[: found.start()] if found else None


def leaves(node: Any) -> Iterator[tuple[str, Any]]:
    """Each key of some settings with its value, at any depth."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield str(key), value
        if isinstance(value, dict | list):
            yield from leaves(value)


def _as_scales(stored: Array) -> Array:
    return looked_up(_POWERS_OF_TWO, stored) if stored.dtype is DType.UINT8 else as_floats(stored)


def _integers(codes: Array, bits: int, plus: int = 0, less: int = 0) -> Array:
    return looked_up(held((np.arange(1 << bits, dtype="f4") + plus) % (1 << bits) - less), codes)


def _block(parts: Parts, shape: Shape, scales: Array, stated: Iterable[Any]) -> Shape:
    """What each scale covers. Shapes alone cannot tell, since the last block may be cut short."""
    if prod(scales.shape) == 1:
        return shape
    if len(shape) == 2 and scales.shape == shape[:1]:
        return 1, shape[1]
    sizes = [(1, shape[-1]), shape[-2:], *(each for each in stated if _is_block(each))]
    blocks = ((1,) * (len(shape) - 2) + tuple(map(min, each, shape[-2:])) for each in sizes)
    fitting = {block for block in blocks if grid_of(shape, block) == scales.shape}
    if len(fitting) != 1:
        raise parts.damaged(
            f"the config does not say how scales of {list(scales.shape)} cover {list(shape)}"
        )
    return fitting.pop()


def _is_block(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(is_count(size) and size for size in value)


def _scaled(values: Array, scales: Array, block: Shape, zeros: Array | None = None) -> Array:
    grid = grid_of(values.shape, block)
    if zeros:
        values = by_blocks(values, "subtract", zeros.reshape(grid), block)
    return by_blocks(values, "multiply", scales.reshape(grid), block)


def _scaled_by_group(parts: Parts, ending: str, values: Array, *tables: Array | None) -> Array:
    """Each row names its group, in any order. The tables are the scales and the zeros."""
    groups = parts.take(ending, [DType.INT32, DType.INT64], values.shape[:1])
    scales, zeros = (each and looked_up(each, groups, parts.stem + ending) for each in tables)
    assert scales
    return _scaled(values, scales, (1, 1), zeros)


def _float8(parts: Parts, settings: Settings) -> Array:
    values = as_floats(parts.take("", _FLOAT8))
    is_named_inverse = parts.has("_scale_inv")
    scales = _as_scales(parts.take("_scale_inv" if is_named_inverse else "_scale", _SCALES))
    if is_named_inverse and not settings:
        _check_is_a_factor(parts, scales)
    # GPTQModel may give some layers blocks of their own.
    own = leaves(settings["dynamic"]) if isinstance(settings.get("dynamic"), dict) else ()
    stated = [value for key, value in own if key == "weight_block_size"]
    stated.append(settings.get("weight_block_size", (128, 128)))
    block = _block(parts, values.shape, scales, stated)
    # Despite its name, it is a factor too, unless the config says otherwise as GPTQModel's does.
    if is_named_inverse and settings.get("weight_scale_semantics"):
        return by_blocks(values, "divide", scales.reshape(grid_of(values.shape, block)), block)
    return _scaled(values, scales, block)


def _check_is_a_factor(parts: Parts, scales: Array) -> None:
    """A factor above 1 would make weights of several hundred."""
    if Tensor("", scales, ())[(0,) * len(scales.shape)].numpy() > 1:
        raise Error(
            f"{parts.stem + '_scale_inv'!r} is too large for a factor, so it may be a divisor, as "
            "GPTQModel's is. Only the model's config tells: give its folder with --config."
        )


def _modelopt(parts: Parts, settings: Settings) -> Array:
    """Its layers may differ in their algorithm, which each one's tensors show."""
    if parts.has("weight_scale_2"):
        words = parts.take("weight", [DType.UINT8], 2)
        values = looked_up(_FLOAT4, unpacked(words, 1, 4, 2 * words.shape[1]))
        scales = as_floats(parts.take("weight_scale", _FLOAT8, grid_of(values.shape, (1, 16))))
        outer = as_floats(parts.take("weight_scale_2", CASTABLE))
        if prod(outer.shape) != 1:
            raise parts.damaged("its weight_scale_2 is more than one number")
        return _scaled(values, _scaled(scales, outer, scales.shape), (1, 16))
    values = as_floats(parts.take("weight", [DType.INT8, *_FLOAT8]))
    stored = parts.take("weight_scale", _SCALES)
    block = (1, 32) if stored.dtype is DType.UINT8 else (128, 128)
    match stored.shape:
        case (rows, 1, columns, 1):
            stored = stored.reshape((rows, columns))
    return _scaled(values, _as_scales(stored), _block(parts, values.shape, stored, [block]))


def _mxfp4(parts: Parts, settings: Settings) -> Array:
    blocks = parts.take("_blocks", [DType.UINT8], 4)
    experts, rows, groups, size = blocks.shape
    scales = _as_scales(parts.take("_scales", [DType.UINT8], blocks.shape[:3]))
    codes = unpacked(blocks.reshape((experts, rows, groups * size)), 2, 4, 2 * groups * size)
    # transformers keeps each expert's floats as [in, out].
    return _scaled(looked_up(_FLOAT4, codes), scales, (1, 1, 2 * size)).permute((0, 2, 1))


def _bitsandbytes_4_bit(parts: Parts, settings: Settings) -> Array:
    # For FSDP, the same bytes are stored as floats.
    words = parts.take("", [DType.UINT8, DType.INT8, *CASTABLE])
    shape, size, outer, offset = _quant_state(parts)
    count = prod(shape)
    if prod(words.shape) * words.dtype.size != (count + 1) // 2:
        raise parts.damaged(f"its bytes are not those of the shape {list(shape)}")

    grid = grid_of((count,), (size,))
    scales = parts.take(".absmax", [DType.UINT8] if outer else CASTABLE, grid)
    if outer:
        scales = looked_up(parts.take(".nested_quant_map", CASTABLE, (256,)), scales)
        factors = parts.take(".nested_absmax", CASTABLE, grid_of(grid, (outer,)))
        scales = _scaled(scales, as_floats(factors), (outer,))
        scales = by_blocks(scales, "add", filled(offset, DType.FLOAT32, (1,)), grid)
    codes = unpacked(words.reshape((prod(words.shape),)), 0, 4, count, order=(1, 0))
    values = looked_up(parts.take(".quant_map", CASTABLE, (16,)), codes)
    return _scaled(values, as_floats(scales), (size,)).reshape(shape)


def _quant_state(parts: Parts) -> tuple[Shape, int, int | None, float]:
    """The weight's shape and block size. If its scales are quantized too, theirs and an offset."""
    kind = "nf4" if parts.has(".quant_state.bitsandbytes__nf4") else "fp4"
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        stored = parts.read(f".quant_state.bitsandbytes__{kind}", [DType.UINT8])
        state = json.loads(stored.tobytes())
        shape, size = tuple(state["shape"]), state["blocksize"]
        outer = state.get("nested_blocksize")
        offset = float(state["nested_offset"]) if outer else 0
        if all(is_count(each) and each for each in (*shape, size, outer or 1)):
            return shape, size, outer, offset
    raise parts.damaged("its quant_state is not valid")


def _bitsandbytes_8_bit(parts: Parts, settings: Settings) -> Array:
    values = as_floats(parts.take("weight", [DType.INT8], 2))
    if parts.has("weight_format") and parts.read("weight_format", [DType.UINT8]).any():
        raise parts.damaged("its weight_format is one for a GPU's tiles")
    rows, columns = values.shape
    largest = as_floats(parts.take("SCB", CASTABLE, (rows,)))
    scales = by_blocks(largest, "divide", filled(127, DType.FLOAT32, (1,)), (rows,))
    return _scaled(values, scales, (1, columns))


def _gptq(parts: Parts, settings: Settings) -> Array:
    words = parts.take("qweight", [DType.INT32], 2)
    scales, zeros, bits = _groups(parts, words.shape[1])
    if bits not in (2, 3, 4, 8) or words.shape[0] * 32 % bits:
        raise parts.damaged("its qzeros do not fit its qweight")
    values = _integers(unpacked(words, 0, bits, words.shape[0] * 32 // bits), bits)
    zeros = _gptq_zeros(zeros, bits, words.shape[1], settings)
    if parts.has("g_idx") or settings.get("desc_act"):
        return _scaled_by_group(parts, "g_idx", values, scales, zeros).permute((1, 0))
    return _in_even_groups(parts, settings, values, scales, zeros)


def _gptq_zeros(words: Array, bits: int, count: int, settings: Settings) -> Array:
    """The first version stores each zero point as one less.

    GPTQModel subtracts from whole words, so that a zero point of 0 borrows from its neighbour.
    """
    is_first = (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2"
    writer = str(_field(settings.get("meta"), "quantizer"))
    found = re.search(r"gptqmodel:(\d{1,4})\.(\d{1,4})", writer)
    if is_first and found and (bits != 3 or (int(found[1]), int(found[2])) < _THREE_BITS_BY_FIELD):
        rows, width = words.shape
        words, is_first = by_blocks(words, "add", _subtracted(bits, width), (rows, 1)), False
    return _integers(unpacked(words, 1, bits, count), bits, plus=is_first)


@lru_cache
def _subtracted(bits: int, width: int) -> Array:
    return held(np.resize(np.array(_SUBTRACTED[bits], np.uint32), (1, width)).view(np.int32))


def _awq(parts: Parts, settings: Settings) -> Array:
    words = parts.take("qweight", [DType.INT32], 2)
    columns = 8 * words.shape[1]
    scales, zeros, bits = _groups(parts, columns)
    if bits != 4:
        raise parts.damaged("its qzeros do not fit its qweight")
    values, zeros = (
        _integers(unpacked(each, 1, 4, columns, _AWQ_ORDER), 4) for each in (words, zeros)
    )
    return _in_even_groups(parts, settings, values, scales, zeros)


def _groups(parts: Parts, columns: int) -> tuple[Array, Array, int]:
    """The scales, the packed zeros, and the bits of a code: 0 where they do not fit together."""
    scales, zeros = parts.take("scales", CASTABLE, 2), parts.take("qzeros", [DType.INT32], 2)
    bits, rest = divmod(zeros.shape[1] * 32, columns)
    fits = scales.shape == (zeros.shape[0], columns) and not rest
    return as_floats(scales), zeros, bits if fits else 0


def _in_even_groups(
    parts: Parts, settings: Settings, values: Array, scales: Array, zeros: Array
) -> Array:
    sizes = (values.shape[0], settings.get("group_size"), settings.get("q_group_size"))
    block = _block(parts, values.shape, scales, [(size, 1) for size in sizes])
    return _scaled(values, scales, block, zeros).permute((1, 0))


def _compressed_tensors(parts: Parts, settings: Settings) -> Array:
    """A layer is matched to one of the config's groups by its shapes, and not by its name."""
    groups = settings.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    rules = [each["weights"] for each in listed if isinstance(_field(each, "weights"), dict)]
    values, bits = _compressed_values(parts, rules)
    stored = parts.take("weight_scale", _SCALES)
    scales = _as_scales(stored)
    if parts.has("weight_global_scale"):
        divisor = as_floats(parts.take("weight_global_scale", CASTABLE, (1,)))
        scales = by_blocks(
            scales, "divide", divisor.reshape((1,) * len(scales.shape)), scales.shape
        )
    stated = [each.get("block_structure") or (1, each.get("group_size")) for each in rules]
    block = _block(parts, values.shape, scales, stated)

    zeros = None
    if parts.has("weight_zero_point") or not any(each.get("symmetric", True) for each in rules):
        zeros = _compressed_zeros(parts, scales.shape, bits)
    if parts.has("weight_g_idx") and len(values.shape) == len(scales.shape) == 2 and block[0] == 1:
        tables = (each and each.permute((1, 0)) for each in (scales, zeros))
        turned = _scaled_by_group(parts, "weight_g_idx", values.permute((1, 0)), *tables)
        return turned.permute((1, 0))
    return _scaled(values, scales, block, zeros)


def _field(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def _compressed_values(parts: Parts, rules: Sequence[Settings]) -> tuple[Array, int]:
    """With their bits, if they are packed integers."""
    if not parts.has("weight_packed"):
        return as_floats(parts.take("weight", [DType.INT8, *_FLOAT8])), 0
    words = parts.take("weight_packed", [DType.INT32, DType.UINT8], 2)
    rows, width = words.shape
    if words.dtype is DType.UINT8:
        return looked_up(_FLOAT4, unpacked(words, 1, 4, 2 * width)), 0
    match parts.read("weight_shape", [DType.INT32, DType.INT64]).tolist():
        case [int(height), int(count)] if height == rows:
            stated = [each.get("num_bits") for each in rules]
            fitting = [n for n in range(1, 9) if n in stated and -(-count * n // 32) == width]
            if len(fitting) == 1:
                [bits] = fitting
                return _integers(unpacked(words, 1, bits, count), bits, less=1 << bits - 1), bits
    raise parts.damaged("its weight_shape and the config's num_bits do not fit its weight_packed")


def _compressed_zeros(parts: Parts, shape: Shape, bits: int) -> Array:
    ending = "weight_zero_point"
    if bits and parts.has(ending) and parts.tensors[parts.stem + ending].dtype is DType.INT32:
        words = parts.take(ending, [DType.INT32], (-(-shape[0] * bits // 32), *shape[1:]))
        return _integers(unpacked(words, 0, bits, shape[0]), bits, less=1 << bits - 1)
    return as_floats(parts.take(ending, [DType.INT8, *_FLOAT8], shape))


def mlx_packings(words: Shape, scales: Shape) -> dict[int, tuple[int, int]]:
    """The bits and group sizes that fit a layer's shapes, by the input's width that each gives."""
    return {
        scales[-1] * size: (bits, size)
        for bits in _MLX_BITS
        for size in _MLX_SIZES
        if words and scales and 0 < scales[-1] * size * bits == words[-1] * 32
    }


def _mlx(parts: Parts, settings: Settings) -> Array:
    words, own = parts.take("weight", [DType.UINT32]), settings.get(parts.stem.removesuffix("."))
    stated = own if isinstance(own, dict) else settings
    # What a layer's own entry leaves open is MLX's default, and not the config's.
    bits, size = stated.get("bits") or 4, stated.get("group_size") or 64
    if not (words.shape and _is_block([bits, size]) and bits <= 8 and size in _MLX_SIZES):
        raise parts.damaged(f"it cannot have {bits!r:.20} bits in groups of {size!r:.20}")
    *rows, length = words.shape
    count, block = length * 32 // bits, (*(1 for _ in rows), size)
    scales = as_floats(parts.take("scales", CASTABLE, grid_of((*rows, count), block)))
    biases = as_floats(parts.take("biases", CASTABLE, scales.shape))
    values = _integers(unpacked(words, len(rows), bits, count), bits)
    return by_blocks(_scaled(values, scales, block), "add", biases, block)


_FP8 = Scheme("float8", r"(?:(?<=weight)_scale|_scale_inv)", _float8, ending="")
_MXFP4 = Scheme("MXFP4", r"(?<=proj)_blocks", _mxfp4, ending="")
_BITSANDBYTES = [
    Scheme("bitsandbytes 4-bit", r"\.absmax", _bitsandbytes_4_bit, ending=""),
    Scheme("bitsandbytes 8-bit", r"(?<![^.])SCB", _bitsandbytes_8_bit),
]

# By a config's quant_method. The schemes under "" need no config.
QUANTIZERS: Mapping[str, Sequence[Scheme]] = {
    "": [*_BITSANDBYTES, _MXFP4, _FP8],
    "bitsandbytes": _BITSANDBYTES,
    "fp8": [_FP8],
    "fbgemm_fp8": [_FP8],
    "mxfp4": [_MXFP4],
    "mlx": [Scheme("MLX", r"(?<=\.)scales", _mlx)],
    "gptq": [Scheme("GPTQ", "qweight", _gptq)],
    "awq": [Scheme("AWQ", "qweight", _awq)],
    "compressed-tensors": [Scheme("compressed-tensors", "weight_scale", _compressed_tensors)],
    "modelopt": [Scheme("ModelOpt", "weight_scale", _modelopt)],
}

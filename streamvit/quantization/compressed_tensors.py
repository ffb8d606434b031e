"""The formats of compressed-tensors, which vLLM loads, as its compressors/ store them."""

from collections.abc import Sequence

from streamvit.dialects.configs import Config
from streamvit.quantization import Layer, Scheme, by_ending, unpacking
from streamvit.quantization.settings import field_of
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import CASTABLE, FLOAT8, DType


def _dequantize(layer: Layer) -> Array:
    """Decode a layer by the group of the config that fits its shapes, whatever its name."""
    groups = layer.settings.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    rules = [each["weights"] for each in listed if isinstance(field_of(each, "weights"), dict)]
    values, bits = _values(layer, rules)
    scales = unpacking.as_scales(layer.take("weight_scale", unpacking.SCALES))
    if layer.get("weight_global_scale"):
        divisor = unpacking.as_floats(layer.take("weight_global_scale", CASTABLE, (1,)))
        scales = unpacking.by_blocks(scales, "divide", divisor, scales.shape)
    stated = [each.get("block_structure") or (1, each.get("group_size")) for each in rules]
    block = unpacking.block_of(layer, values.shape, scales, stated)

    zeros = None
    if layer.get("weight_zero_point") or not any(each.get("symmetric", True) for each in rules):
        zeros = _zero_points(layer, scales.shape, bits)
    if layer.get("weight_g_idx") and len(values.shape) == len(scales.shape) == 2 and block[0] == 1:
        tables = (each and each.permute((1, 0)) for each in (scales, zeros))
        turned = unpacking.scaled_by_group(layer, "weight_g_idx", values.permute((1, 0)), *tables)
        return turned.permute((1, 0))
    return unpacking.scaled(values, scales, block, zeros)


def _values(layer: Layer, rules: Sequence[Config]) -> tuple[Array, int]:
    """Return the values before scaling, and their bits if they are packed integers."""
    if not layer.get("weight_packed"):
        return unpacking.as_floats(layer.take("weight", [DType.INT8, *FLOAT8])), 0
    words = layer.take("weight_packed", [DType.INT32, DType.UINT8], 2)
    rows, width = words.shape
    if words.dtype is DType.UINT8:
        return unpacking.float4(words), 0
    match layer.read("weight_shape", [DType.INT32, DType.INT64]).tolist():
        case [int(height), int(count)] if height == rows:
            stated = [each.get("num_bits") for each in rules]
            fitting = [n for n in range(1, 9) if n in stated and -(-count * n // 32) == width]
            if len(fitting) == 1:
                [bits] = fitting
                return unpacking.integers(words, 1, bits, count, less=1 << bits - 1), bits
    raise layer.damaged("its weight_shape and the config's num_bits do not fit its weight_packed")


def _zero_points(layer: Layer, shape: Shape, bits: int) -> Array:
    member = "weight_zero_point"
    if bits and (stored := layer.get(member)) and stored.dtype is DType.INT32:
        words = layer.take(member, [DType.INT32], (-(-shape[0] * bits // 32), *shape[1:]))
        return unpacking.integers(words, 0, bits, shape[0], less=1 << bits - 1)
    return unpacking.as_floats(layer.take(member, [DType.INT8, *FLOAT8], shape))


SCHEME = Scheme("compressed-tensors", by_ending("weight_(packed|scale)"), _dequantize)

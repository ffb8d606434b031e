"""The NF4 and FP4 of bitsandbytes, as its functional.py reads them, and its 8 bits."""

import json
from contextlib import suppress
from math import prod

from streamvit.formats.common.headers import is_count
from streamvit.quantization import Layer, Scheme, by_ending
from streamvit.quantization.unpacking import as_floats, by_blocks, looked_up, scaled, unpacked
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Shape, grid_of
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.in_memory import filled

_NF4, _FP4 = "weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"


def _from_4_bits(layer: Layer) -> Array:
    # For FSDP, the same bytes are stored as floats.
    words = layer.take("weight", [DType.UINT8, DType.INT8, *CASTABLE])
    shape, size, outer, offset = _quant_state(layer)
    count = prod(shape)
    if prod(words.shape) * words.dtype.size != (count + 1) // 2:
        raise layer.damaged(f"its bytes are not those of the shape {list(shape)}")

    grid = grid_of((count,), (size,))
    scales = layer.take("weight.absmax", [DType.UINT8] if outer else CASTABLE, grid)
    if outer:
        scales = looked_up(layer.take("weight.nested_quant_map", CASTABLE, (256,)), scales)
        factors = layer.take("weight.nested_absmax", CASTABLE, grid_of(grid, (outer,)))
        scales = scaled(scales, as_floats(factors), (outer,))
        scales = by_blocks(scales, "add", filled(offset, DType.FLOAT32, (1,)), grid)
    codes = unpacked(words.reshape((prod(words.shape),)), 0, 4, count, order=(1, 0))
    values = looked_up(layer.take("weight.quant_map", CASTABLE, (16,)), codes)
    return scaled(values, as_floats(scales), (size,)).reshape(shape)


def _quant_state(layer: Layer) -> tuple[Shape, int, int | None, float]:
    """Read the weight's shape and block size, and the block size and offset of nested scales."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        state = json.loads(layer.read(_NF4 if layer.get(_NF4) else _FP4, [DType.UINT8]).tobytes())
        shape, size = tuple(state["shape"]), state["blocksize"]
        outer = state.get("nested_blocksize")
        offset = float(state["nested_offset"]) if outer else 0
        if all(is_count(each) and each for each in (*shape, size, outer or 1)):
            return shape, size, outer, offset
    raise layer.damaged("its quant_state is not valid")


def _from_8_bits(layer: Layer) -> Array:
    values = as_floats(layer.take("weight", [DType.INT8], 2))
    if layer.get("weight_format") and layer.read("weight_format", [DType.UINT8]).any():
        raise layer.damaged("its weight_format is one for a GPU's tiles")
    rows, columns = values.shape
    largest = as_floats(layer.take("SCB", CASTABLE, (rows,)))
    scales = by_blocks(largest, "divide", filled(127, DType.FLOAT32, (1,)), (rows,))
    return scaled(values, scales, (1, columns))


_OF_4_BITS = r"(?<=weight)\.absmax|\.quant_state\.\w+"
SCHEMES = (
    Scheme("bitsandbytes 4-bit", by_ending(_OF_4_BITS, ""), _from_4_bits),
    Scheme("bitsandbytes 8-bit", by_ending(r"(?<![^.])SCB"), _from_8_bits),
)

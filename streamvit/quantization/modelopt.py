"""The exports of NVIDIA's ModelOpt. Each layer's tensors show its algorithm, which may differ."""

from math import prod

from streamvit.quantization import Layer, Scheme, by_ending
from streamvit.quantization.unpacking import SCALES, as_floats, as_scales, block_of, float4, scaled
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import grid_of
from streamvit.tensor.dtypes import CASTABLE, FLOAT8, DType


def _dequantize(layer: Layer) -> Array:
    if layer.get("weight_scale_2"):  # NVFP4.
        values = float4(layer.take("weight", [DType.UINT8], 2))
        scales = as_floats(layer.take("weight_scale", FLOAT8, grid_of(values.shape, (1, 16))))
        outer = as_floats(layer.take("weight_scale_2", CASTABLE))
        if prod(outer.shape) != 1:
            raise layer.damaged("its weight_scale_2 is more than one number")
        return scaled(values, scaled(scales, outer, scales.shape), (1, 16))
    values = as_floats(layer.take("weight", [DType.INT8, *FLOAT8]))
    stored = layer.take("weight_scale", SCALES)
    block = (1, 32) if stored.dtype is DType.UINT8 else (128, 128)
    match stored.shape:
        case (rows, 1, columns, 1):
            stored = stored.reshape((rows, columns))
    return scaled(values, as_scales(stored), block_of(layer, values.shape, stored, [block]))


SCHEME = Scheme("ModelOpt", by_ending("weight_scale"), _dequantize)

"""The experts of GPT-OSS, as transformers' integrations/mxfp4.py reads them."""

from streamvit.quantization import Layer, Scheme, by_ending
from streamvit.quantization.unpacking import as_scales, float4, scaled
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import DType


def _dequantize(layer: Layer) -> Array:
    blocks = layer.take("weight_blocks", [DType.UINT8], 4)
    experts, rows, groups, size = blocks.shape
    scales = as_scales(layer.take("weight_scales", [DType.UINT8], blocks.shape[:3]))
    values = float4(blocks.reshape((experts, rows, groups * size)))
    # transformers keeps each expert's floats as [in, out].
    return scaled(values, scales, (1, 1, 2 * size)).permute((0, 2, 1))


SCHEME = Scheme("MXFP4", by_ending("(?<=proj)_blocks", ""), _dequantize)

"""AWQ's GEMM form. It has GPTQ's tensors, packed along the other axis and in another order."""

from streamvit.quantization import Layer, Scheme, by_ending, gptq
from streamvit.quantization.unpacking import integers
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import DType

_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def _dequantize(layer: Layer) -> Array:
    words = layer.take("qweight", [DType.INT32], 2)
    columns = 8 * words.shape[1]
    scales, zeros, bits = gptq.groups_of(layer, columns)
    if bits != 4:
        raise layer.damaged("its qzeros do not fit its qweight")
    values, zeros = (integers(each, 1, 4, columns, _ORDER) for each in (words, zeros))
    return gptq.in_even_groups(layer, values, scales, zeros)


SCHEME = Scheme("AWQ", by_ending("qweight"), _dequantize)

"""GPTQ's integers, as AutoGPTQ and GPTQModel pack them: [in, out], in groups along the input."""

import re
from functools import lru_cache

import numpy as np

from streamvit.quantization import Layer, Scheme, by_ending, unpacking
from streamvit.quantization.settings import field_of
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.in_memory import held

# By the bits, what GPTQModel subtracts from the words of zero points, in turn. It is 1 in each
# field, but for 3 bits.
_SUBTRACTED = {
    2: (0x55555555,),
    3: (0x24924924, 0x92492492, 0x49249249),
    4: (0x11111111,),
    8: (0x01010101,),
}
_THREE_BITS_BY_FIELD = (6, 1)  # From this version of GPTQModel on.


def _dequantize(layer: Layer) -> Array:
    words = layer.take("qweight", [DType.INT32], 2)
    scales, zeros, bits = groups_of(layer, words.shape[1])
    if bits not in _SUBTRACTED or words.shape[0] * 32 % bits:
        raise layer.damaged("its qzeros do not fit its qweight")
    values = unpacking.integers(words, 0, bits, words.shape[0] * 32 // bits)
    zeros = _zero_points(layer, zeros, bits, words.shape[1])
    if layer.get("g_idx") or layer.settings.get("desc_act"):
        return unpacking.scaled_by_group(layer, "g_idx", values, scales, zeros).permute((1, 0))
    return in_even_groups(layer, values, scales, zeros)


def _zero_points(layer: Layer, words: Array, bits: int, count: int) -> Array:
    """Unpack the zero points, each of which the format's first version stores as one less.

    GPTQModel subtracts from whole words, so that a zero point of 0 borrows from its neighbour.
    """
    settings = layer.settings
    is_first = (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2"
    writer = str(field_of(settings.get("meta"), "quantizer"))
    found = re.search(r"gptqmodel:(\d{1,4})\.(\d{1,4})", writer)
    if is_first and found and (bits != 3 or (int(found[1]), int(found[2])) < _THREE_BITS_BY_FIELD):
        rows, width = words.shape
        words = unpacking.by_blocks(words, "add", _subtracted(bits, width), (rows, 1))
        is_first = False
    table = (np.arange(1 << bits, dtype=np.float32) + is_first) % (1 << bits)
    return unpacking.looked_up(held(table), unpacking.unpacked(words, 1, bits, count))


@lru_cache
def _subtracted(bits: int, width: int) -> Array:
    return held(np.resize(np.array(_SUBTRACTED[bits], np.uint32), (1, width)).view(np.int32))


def groups_of(layer: Layer, columns: int) -> tuple[Array, Array, int]:
    """Return the scales, the packed zeros, and the bits of a code: 0 where they do not fit."""
    scales, zeros = layer.take("scales", CASTABLE, 2), layer.take("qzeros", [DType.INT32], 2)
    bits, rest = divmod(zeros.shape[1] * 32, columns)
    fits = scales.shape == (zeros.shape[0], columns) and not rest
    return unpacking.as_floats(scales), zeros, bits if fits else 0


def in_even_groups(layer: Layer, values: Array, scales: Array, zeros: Array) -> Array:
    """Scale rows whose groups follow one another, and turn the result to [out, in]."""
    sizes = (values.shape[0], *map(layer.settings.get, ("group_size", "q_group_size")))
    block = unpacking.block_of(layer, values.shape, scales, [(size, 1) for size in sizes])
    return unpacking.scaled(values, scales, block, zeros).permute((1, 0))


SCHEME = Scheme("GPTQ", by_ending(r"qweight|(?<![^.])g_idx"), _dequantize)

"""Weights in float8, with a scale for each block, row or tensor, as DeepSeek and Qwen have them."""

from streamvit.errors import Error
from streamvit.quantization import Layer, Scheme, by_ending
from streamvit.quantization.settings import leaves
from streamvit.quantization.unpacking import SCALES, as_floats, as_scales, block_of, by_blocks
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import FLOAT8


def _dequantize(layer: Layer) -> Array:
    values, settings = as_floats(layer.take("weight", FLOAT8)), layer.settings
    inverse = layer.get("weight_scale_inv")
    scales = as_scales(layer.take("weight_scale_inv" if inverse else "weight_scale", SCALES))
    # A factor above 1 would make weights of several hundred.
    if inverse and not settings and Tensor("", scales, ())[(0,) * len(scales.shape)].numpy() > 1:
        raise Error(
            f"{inverse.name!r} is too large for a factor, so it may be a divisor, as "
            "GPTQModel's is. Only the model's config tells: give its folder with --config."
        )
    # GPTQModel may give some layers blocks of their own.
    own = leaves(settings["dynamic"]) if isinstance(settings.get("dynamic"), dict) else ()
    stated = [value for key, value in own if key == "weight_block_size"]
    stated.append(settings.get("weight_block_size", (128, 128)))
    block = block_of(layer, values.shape, scales, stated)
    # Despite its name, it is a factor too, unless the config says otherwise as GPTQModel's does.
    is_divisor = inverse and settings.get("weight_scale_semantics")
    return by_blocks(values, "divide" if is_divisor else "multiply", scales, block)


SCHEME = Scheme("float8", by_ending(r"(?<=weight)_scale|_scale_inv", ""), _dequantize)

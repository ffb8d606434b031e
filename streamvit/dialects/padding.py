"""Zeros that a dialect adds along an axis, in both directions."""

from dataclasses import replace

from streamvit.dialects.rules import Padding
from streamvit.lazy import boxes, computed
from streamvit.lazy.arrays import Joined
from streamvit.tensor import Tensor

_READ_AT_ONCE = 1 << 16


def pad(tensor: Tensor, padding: Padding) -> Tensor:
    axis = padding.axis
    size = tensor.shape[axis]
    padded = next((each for each in padding.sizes if each >= size), size)
    if padded == size:
        return tensor
    shape = (*tensor.shape[:axis], padded - size, *tensor.shape[axis + 1 :])
    array = Joined((tensor.array, computed.filled(0, tensor.dtype, shape)), axis)
    return tensor.altered(array, f"padded with zeros from {size} channels to {padded}")


def strip(tensor: Tensor, padding: Padding) -> Tensor:
    """Only the values tell padding from weights, so this reads some of them."""
    if padding.axis >= len(tensor.shape) or tensor.shape[padding.axis] not in padding.sizes:
        return tensor
    before = (slice(None),) * padding.axis
    size = padded = tensor.shape[padding.axis]
    while size - 1 not in (0, *padding.sizes) and _is_zero(tensor[(*before, size - 1)]):
        size -= 1
    if size == padded:
        return tensor
    array = tensor[(*before, slice(size))].array
    return tensor.altered(array, f"stripped of zeros from {padded} channels to {size}")


def _is_zero(tensor: Tensor) -> bool:
    return not any(
        any(replace(tensor, array=tensor.array.crop(box)).numpy().tobytes().strip(b"\0"))
        for box in boxes.tiles(tensor.shape, _READ_AT_ONCE, tensor.array.fast_axis)
    )

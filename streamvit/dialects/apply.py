"""Apply a rule, forwards and backwards, for a dialect's table and a recipe's [rewrite] alike.

Forwards, a rule's members are fused along their first axis, padded, laid out, given a constant and
stacked. Backwards, each of those is undone in the opposite order.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from streamvit.dialects.layout import Layout
from streamvit.models.patterns import Numbers
from streamvit.tensor import Tensor, boxes, in_memory, stages
from streamvit.tensor.arrays import Joined, wide_enough
from streamvit.tensor.dtypes import DType

_READ_AT_ONCE = 1 << 16


@dataclass(frozen=True, slots=True)
class Padding:
    """Zeros along an axis of the fused members, up to the next of these sizes."""

    axis: int
    sizes: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Arrangement:
    """What a rule does to values, from its members to its whole, whatever their names are."""

    padding: Padding | None = None
    layout: Layout | None = None
    addend: float = 0
    stack: str = ""  # The letter of the number that runs along a new first axis, if there is one.


def forwards(
    rule: Arrangement,
    name: str,
    members: Sequence[Tensor],
    fused: int,
    sizes: Mapping[str, int],
    dtype: DType | None,
) -> Tensor:
    """Make the whole from its members, of which each `fused` in a row make one layer of a stack.

    `sizes` are those of the layout's factors, and `dtype` is what a later stage will cast to.
    """
    members = [_widened(each, rule, dtype) for each in members]
    if len({each.dtype for each in members}) > 1:
        members = list(stages.cast(members, dtype))
    layers = []
    for layer in stages.join_each(name, members, fused):
        layer = _padded(layer, rule.padding) if rule.padding else layer
        layer = rule.layout.apply(layer, sizes) if rule.layout else layer
        layers.append(stages.add(layer, rule.addend))
    return stages.stack(name, layers) if rule.stack else layers[0]


def layers_of(whole: Tensor, rule: Arrangement, numbers: Numbers) -> list[tuple[Tensor, Numbers]]:
    """List the layers of a stack, or else the whole, each with the numbers of its members."""
    if not rule.stack:
        return [(whole, numbers)]
    return [(layer, {**numbers, rule.stack: at}) for at, layer in enumerate(stages.unstack(whole))]


def backwards(
    rule: Arrangement,
    layer: Tensor,
    names: Sequence[str],
    shares: Sequence[int],
    sizes: Mapping[str, int],
    dtype: DType | None = None,
    least: int = 1,
) -> Iterator[Tensor]:
    """Take one of `layers_of` apart into its members. Padding is stripped down to `least` at most.

    Unequal members have rows in proportion to `shares`. Those with a 0 take the rows that are left.
    """
    layer = stages.add(_widened(layer, rule, dtype), -rule.addend)
    layer = rule.layout.reverse().apply(layer, sizes) if rule.layout else layer
    layer = _stripped(layer, rule.padding, least) if rule.padding else layer
    if 0 in shares:
        left = (sum(layer.shape[:1]) - sum(shares)) // shares.count(0)
        shares = [each or max(left, 1) for each in shares]
    return stages.split(layer, names, shares)


def _widened(tensor: Tensor, rule: Arrangement, dtype: DType | None) -> Tensor:
    """Widen a tensor whose values will change, so that only the later cast rounds them."""
    return replace(tensor, array=wide_enough(tensor.array, dtype)) if rule.addend else tensor


def _padded(tensor: Tensor, padding: Padding) -> Tensor:
    axis, size = padding.axis, tensor.shape[padding.axis]
    padded = next((each for each in padding.sizes if each >= size), size)
    if padded == size:
        return tensor
    shape = (*tensor.shape[:axis], padded - size, *tensor.shape[axis + 1 :])
    array = Joined((tensor.array, in_memory.filled(0, tensor.dtype, shape)), axis)
    return tensor.altered(array, f"padded with zeros from {size} channels to {padded}")


def _stripped(tensor: Tensor, padding: Padding, least: int) -> Tensor:
    """Take the zeros off. Only the values tell padding from weights, so this reads some."""
    axis, sizes = padding.axis, padding.sizes
    if axis >= len(tensor.shape) or tensor.shape[axis] not in sizes:
        return tensor
    before = (slice(None),) * axis
    size = padded = tensor.shape[axis]
    while size > least and size - 1 not in sizes and _is_zero(tensor[(*before, size - 1)]):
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

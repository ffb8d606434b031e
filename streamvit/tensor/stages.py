"""The stages that know nothing of models.

A stage is a generator from lazy tensors to lazy tensors. It holds back only an open group, as
`gather` does with Q, K and V.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from streamvit.errors import Error, UsageError, listing
from streamvit.tensor import Tensor, in_memory, resampling
from streamvit.tensor.arrays import Array, Cast, Joined, as_type
from streamvit.tensor.dtypes import CASTABLE, DType

_MOST_STACKED = 4096


@dataclass(frozen=True, slots=True)
class Member:
    """A tensor with its place in a group. A group of one is a renaming."""

    tensor: Tensor
    group: str
    position: int
    group_size: int


def gather(members: Iterable[Member]) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield each group with its members in order, as soon as the last of them arrives."""
    waiting: dict[str, dict[int, Tensor]] = {}
    for member in members:
        pieces = waiting.setdefault(member.group, {})
        pieces[member.position] = member.tensor
        if len(pieces) == member.group_size:
            del waiting[member.group]
            yield member.group, [pieces[position] for position in sorted(pieces)]
    if waiting:
        raise Error(f"The source has only part of {listing(waiting)}. Check that it is complete.")


def join(name: str, pieces: Sequence[Tensor]) -> Tensor:
    """Join tensors along their first axis."""
    if len(pieces) == 1:
        return replace(pieces[0], name=name)
    origins = tuple(dict.fromkeys(origin for each in pieces for origin in each.origins))
    kinds = {(each.dtype, each.shape[1:]) for each in pieces}
    if len(kinds) > 1 or not all(each.shape for each in pieces):
        found = " and ".join(dict.fromkeys(f"{each.dtype} {list(each.shape)}" for each in pieces))
        raise Error(
            f"{listing(origins)} cannot be fused into {name!r}: they are {found}. "
            "If only their dtypes differ, choose one with --dtype."
        )
    generated = pieces[0].generated if all(each.generated for each in pieces) else ""
    changed = next(filter(None, (each.changed for each in pieces)), "")
    array = Joined(tuple(each.array for each in pieces), axis=0)
    return Tensor(name, array, origins, generated, changed)


def join_each(name: str, pieces: Sequence[Tensor], count: int) -> list[Tensor]:
    """Join each `count` pieces in a row."""
    return [join(name, pieces[first : first + count]) for first in range(0, len(pieces), count)]


def split(tensor: Tensor, names: Sequence[str], ratios: Sequence[int] = ()) -> Iterator[Tensor]:
    """Cut along the first axis, one piece for each name: equally, or in these ratios."""
    if len(names) == 1:
        yield replace(tensor, name=names[0])
        return
    edges = list(accumulate(ratios or [1] * len(names), initial=0))
    if not tensor.shape or any(tensor.shape[0] * edge % edges[-1] for edge in edges):
        pieces = f"parts of {':'.join(map(str, ratios))}" if ratios else f"{len(names)} equal parts"
        raise Error(
            f"{tensor.name!r} has the shape {list(tensor.shape)}, which does not split into "
            f"{pieces}. Check that it belongs to this model."
        )
    rows = pairwise(tensor.shape[0] * edge // edges[-1] for edge in edges)
    for name, (start, stop) in zip(names, rows, strict=True):
        yield replace(tensor[start:stop], name=name)


def stack(name: str, layers: Sequence[Tensor]) -> Tensor:
    """Stack tensors along a new first axis."""
    if odd := next((each for each in layers if each.shape != layers[0].shape), None):
        raise Error(
            f"{layers[0].origin!r} and {odd.origin!r} cannot be stacked into {name!r}: their "
            f"shapes are {list(layers[0].shape)} and {list(odd.shape)}. Check the names."
        )
    return join(name, [replace(each, array=_with_first_axis(each.array)) for each in layers])


def _with_first_axis(array: Array) -> Array:
    """Add an axis, to each member of a joined array so that it still passes from its file."""
    if isinstance(array, Joined):
        return Joined(tuple(map(_with_first_axis, array.members)), array.axis + 1)
    return array.reshape((1, *array.shape))


def unstack(tensor: Tensor) -> list[Tensor]:
    if not (tensor.shape and 0 < tensor.shape[0] <= _MOST_STACKED):
        raise Error(
            f"{tensor.name!r} has the shape {list(tensor.shape)}, where a stack of up to "
            f"{_MOST_STACKED} tensors is expected. Check that it belongs to this model."
        )
    return [tensor[number] for number in range(tensor.shape[0])]


def add(tensor: Tensor, constant: float) -> Tensor:
    if not constant:
        return tensor
    if tensor.dtype not in CASTABLE:
        raise Error(f"{tensor.origin!r} is {tensor.dtype}, and must change. Make it a float first.")
    # The constant is as wide as the sum, so that the result is rounded only once.
    wide = tensor.dtype if tensor.dtype is DType.FLOAT64 else DType.FLOAT32
    terms = as_type(tensor.array, wide), in_memory.filled(constant, wide, tensor.shape)
    total = as_type(resampling.added(*terms), tensor.dtype)
    how = f"{abs(constant):g} is {'added to' if constant > 0 else 'subtracted from'} it"
    return tensor.altered(total, how)


def cast(tensors: Iterable[Tensor], dtype: DType | None) -> Iterator[Tensor]:
    """Give every float tensor this dtype. Integers, bools and complex numbers keep theirs."""
    for tensor in tensors:
        if dtype and tensor.dtype.is_float8:
            raise Error(
                f"{tensor.name!r} is {tensor.dtype}: a quantized weight, which means little "
                "without its scale. Add --dequantize, or leave --dtype out."
            )
        if dtype and tensor.dtype in CASTABLE and tensor.dtype is not dtype:
            yield replace(tensor, array=Cast(tensor.array, dtype))
        else:
            yield tensor


def distinct(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Refuse two tensors of one name."""
    origins: dict[str, str] = {}
    for tensor in tensors:
        if tensor.name in origins:
            raise UsageError(
                f"{origins[tensor.name]!r} and {tensor.origin!r} would both become "
                f"{tensor.name!r}. Leave one of them out with --drop."
            )
        origins[tensor.name] = tensor.origin
        yield tensor

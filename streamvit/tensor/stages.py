"""The stages that know nothing of models.

A stage is a generator from lazy tensors to lazy tensors. It holds back only an open group, as
`fuse` does with Q, K and V.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from streamvit.errors import Error, UsageError, listing
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Cast, Joined
from streamvit.tensor.dtypes import CASTABLE, DType


@dataclass(frozen=True, slots=True)
class Member:
    """A tensor with its place in a group. A group of one is a renaming."""

    tensor: Tensor
    group: str
    position: int
    group_size: int


def fuse(members: Iterable[Member]) -> Iterator[Tensor]:
    """Join each group along its first axis, as soon as its last member arrives."""
    waiting: dict[str, dict[int, Tensor]] = {}
    for member in members:
        parts = waiting.setdefault(member.group, {})
        parts[member.position] = member.tensor
        if len(parts) == member.group_size:
            del waiting[member.group]
            yield join(member.group, [parts[position] for position in sorted(parts)])
    if waiting:
        raise Error(f"The source has only part of {listing(waiting)}. Check that it is complete.")


def join(name: str, parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return replace(parts[0], name=name)
    origins = tuple(dict.fromkeys(origin for part in parts for origin in part.origins))
    if len({(part.dtype, part.shape[1:]) for part in parts}) > 1:
        found = ", ".join(f"{part.dtype} {list(part.shape)}" for part in parts)
        raise Error(
            f"{listing(origins)} cannot be fused into {name!r}: they are {found}. "
            "If only their dtypes differ, choose one with --dtype."
        )
    generated = parts[0].generated if all(part.generated for part in parts) else ""
    changed = next(filter(None, (part.changed for part in parts)), "")
    array = Joined(tuple(part.array for part in parts), axis=0)
    return Tensor(name, array, origins, generated, changed)


def split(tensor: Tensor, names: Sequence[str]) -> Iterator[Tensor]:
    """Cut a tensor along its first axis into equal parts, one for each name."""
    if len(names) == 1:
        yield replace(tensor, name=names[0])
        return
    if not tensor.shape or tensor.shape[0] % len(names):
        raise Error(
            f"{tensor.name!r} has the shape {list(tensor.shape)}, which does not split into "
            f"{len(names)} equal parts. Check that it belongs to this model."
        )
    rows = tensor.shape[0] // len(names)
    for position, name in enumerate(names):
        yield replace(tensor[position * rows : (position + 1) * rows], name=name)


def cast(tensors: Iterable[Tensor], dtype: DType | None) -> Iterator[Tensor]:
    """Give every float tensor this dtype. Integers, bools and complex numbers keep theirs."""
    for tensor in tensors:
        if dtype and tensor.dtype.is_float8:
            raise Error(
                f"{tensor.name!r} is {tensor.dtype}: a quantised weight, which means little "
                "without its scale. Leave --dtype out, or dequantise the model first."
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

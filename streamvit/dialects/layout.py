"""A reversible change of a tensor's shape, in einops' notation.

einops itself works on whole arrays. Here a layout such as "(heads size) in -> in heads size"
becomes a reshape, a permutation and another reshape of a lazy one.
"""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from streamvit.errors import Error, UsageError
from streamvit.tensor import Tensor

# The named factors of each axis. An axis of size 1 has none.
Axes = tuple[tuple[str, ...], ...]

_SIDE = re.compile(r"(\s*(\([\w\s]*\)|\b\w+\b)){0,32}\s*")
_SIZE = re.compile(r"[2-9]")  # A factor that is its own size.
_OF_HEADS = {"heads", "head_width", "half_head", "key_heads"}


@dataclass(frozen=True)
class Layout:
    before: Axes
    after: Axes

    @classmethod
    @cache
    def parse(cls, text: str) -> "Layout":
        sides = text.split("->")
        if len(sides) != 2 or not all(_SIDE.fullmatch(side) for side in sides):
            raise Error(f"the layout {text!r} is not of the form 'a (b c) -> c a b'")
        before, after = map(_parse_side, sides)
        factors = _factors(before)
        if sorted(factors) != sorted(_factors(after)) or len(set(factors)) < len(factors):
            raise Error(f"the layout {text!r} must name each axis once on each side")
        return cls(before, after)

    @property
    def factors(self) -> list[str]:
        return _factors(self.before)

    @property
    def keeps_shape(self) -> bool:
        """Does it only reorder within axes? Then the shapes need none of its sizes."""
        return list(map(sorted, self.before)) == list(map(sorted, self.after))

    def open_factors(self, known: Container[str]) -> list[str]:
        """List the unknown factors of the first axis that `apply` could not split."""
        axes = (
            [n for n in axis if n not in known and not _SIZE.fullmatch(n)] for axis in self.before
        )
        return next((unknown for unknown in axes if len(unknown) > 1), [])

    def reverse(self) -> "Layout":
        return Layout(self.after, self.before)

    def apply(self, tensor: Tensor, known: Mapping[str, int]) -> Tensor:
        """Rearrange a tensor. The `known` sizes settle how an axis of several factors splits."""
        sizes = self._measure(tensor, known)
        factors = self.factors
        array = (
            tensor.array.reshape(tuple(sizes[name] for name in factors))
            .permute(tuple(factors.index(name) for name in _factors(self.after)))
            .reshape(tuple(prod(sizes[name] for name in axis) for axis in self.after))
        )
        return replace(tensor, array=array)

    def merged_sizes(self, tensor: Tensor, known: Mapping[str, int]) -> dict[str, int]:
        """Find the sizes that show in the tensor's shape, and will not in the result's."""
        sizes = self._measure(tensor, known)
        return {name: sizes[name] for axis in self.after if len(axis) > 1 for name in axis}

    def _measure(self, tensor: Tensor, known: Mapping[str, int]) -> dict[str, int]:
        if len(tensor.shape) != len(self.before):
            raise self._misfit(tensor, {})
        sizes: dict[str, int] = {}
        for factors, length in zip(self.before, tensor.shape, strict=True):
            given = {name: known[name] for name in factors if name in known and len(factors) > 1}
            given |= {name: int(name) for name in factors if _SIZE.fullmatch(name)}
            unknown = [name for name in factors if name not in given]
            if len(unknown) > 1:
                raise _open_split_error(tensor, unknown)
            sizes |= given | dict.fromkeys(unknown, length // max(prod(given.values()), 1))
            if prod(sizes[name] for name in factors) != length:
                raise self._misfit(tensor, given)
        return sizes

    def _misfit(self, tensor: Tensor, given: Mapping[str, int]) -> Error:
        expected = ", ".join(" * ".join(axis) or "1" for axis in self.before)
        settled = "".join(f" with {size} {name}" for name, size in given.items())
        return Error(
            f"{tensor.origin!r} has the shape {list(tensor.shape)}, where [{expected}]"
            f"{settled} is expected. Check that it belongs to this model."
        )


def _open_split_error(tensor: Tensor, unknown: Sequence[str]) -> Error:
    if _OF_HEADS.intersection(unknown):
        return UsageError(
            f"{tensor.origin!r} needs the number of heads, which the weights do not show. Give it "
            "with --heads."
        )
    return UsageError(
        f"The layout of {tensor.origin!r} needs the size of {unknown[0]!r}, which nothing tells. "
        f"In the recipe, add it to the model's facts, as facts = {{ {unknown[0]} = N }}."
    )


def _parse_side(side: str) -> Axes:
    return tuple(
        tuple(name for name in axis.strip("()").split() if name != "1")
        for axis in re.findall(r"\([^)]*\)|\w+", side)
    )


def _factors(side: Axes) -> list[str]:
    return [name for axis in side for name in axis]

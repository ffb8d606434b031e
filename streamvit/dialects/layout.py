"""Reversible rearrangements in einops' notation: "(heads size) in -> in heads size".

einops itself works on whole arrays. Here a layout becomes a reshape, a permutation and another
reshape of a lazy one.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from streamvit.errors import Error
from streamvit.tensor import Tensor

# The named factors of each axis. An axis of size 1 has none.
Side = tuple[tuple[str, ...], ...]

_SIDE = re.compile(r"(\s*(\([\w\s]*\)|\b\w+\b)){0,32}\s*")


@dataclass(frozen=True)
class Layout:
    before: Side
    after: Side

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

    def reverse(self) -> "Layout":
        return Layout(self.after, self.before)

    def apply(self, tensor: Tensor, known: Mapping[str, int]) -> Tensor:
        """`known` gives the sizes that settle how an axis of several factors splits."""
        sizes = self._measure(tensor, known)
        factors = _factors(self.before)
        array = (
            tensor.array.reshape(tuple(sizes[name] for name in factors))
            .permute(tuple(factors.index(name) for name in _factors(self.after)))
            .reshape(tuple(prod(sizes[name] for name in axis) for axis in self.after))
        )
        return replace(tensor, array=array)

    def merged_sizes(self, tensor: Tensor) -> dict[str, int]:
        """The sizes that show in the tensor's shape, and will not in the result's."""
        sizes = self._measure(tensor, {})
        return {name: sizes[name] for axis in self.after if len(axis) > 1 for name in axis}

    def _measure(self, tensor: Tensor, known: Mapping[str, int]) -> dict[str, int]:
        if len(tensor.shape) != len(self.before):
            raise self._misfit(tensor, {})
        sizes: dict[str, int] = {}
        for factors, length in zip(self.before, tensor.shape, strict=True):
            given = {name: known[name] for name in factors if name in known and len(factors) > 1}
            unknown = [name for name in factors if name not in given]
            if len(unknown) > 1:
                raise Error(
                    f"{tensor.name!r} needs the number of {unknown[0]}, which the weights do not "
                    f"show. Give it with --{unknown[0]}."
                )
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


def _parse_side(side: str) -> Side:
    return tuple(
        tuple(name for name in axis.strip("()").split() if name != "1")
        for axis in re.findall(r"\([^)]*\)|\w+", side)
    )


def _factors(side: Side) -> list[str]:
    return [name for axis in side for name in axis]

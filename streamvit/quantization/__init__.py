"""Quantized storage: how each scheme is found, turned into floats, and made from them.

A scheme is one module here, with an entry in `registry`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs import Config
from streamvit.errors import DamagedError, Error
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.block_types import BlockType
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import DType

Find = Callable[[str, BlockType | None], str | None]

_LONGEST_STATE = 4096


@dataclass(frozen=True)
class Scheme:
    """One way to store a weight in fewer bits. Either direction may be absent."""

    name: str
    # From a tensor's name and blocks: the name in floats of the weight that it marks, if any.
    find: Find
    dequantize: Callable[["Layer"], Array] | None = None  # To float32.
    # Adds to a source's settings what its loader would work out for itself.
    complete: Callable[[Checkpoint, Config, Ledger], Config] = lambda source, stated, ledger: stated
    # A stage over all tensors, since layers may share a scale. Those that stay floats pass too.
    quantize: Callable[[Iterable[Tensor], "Job"], Iterator[Tensor]] | None = None
    # What the output's config or metadata must say of the tensors that `quantize` gave.
    config: Callable[[Sequence[Tensor]], Config] = lambda tensors: {}
    bits: int = 0  # Of the narrowest codes that it writes, which bounds their rounding.


@dataclass(frozen=True)
class Job:
    """What a scheme may need to know to quantize one model."""

    checkpoint: Checkpoint
    wants: Callable[[Tensor], bool]  # Can the target's loader take this tensor quantized?
    ledger: Ledger
    ggml: Path | None  # As the option gives it.


@dataclass(frozen=True)
class Layer:
    """The tensors that store one weight, by their last names. Those that are taken are used up."""

    name: str  # Of the weight in floats.
    tensors: Mapping[str, Tensor]  # All of the source's.
    settings: Config  # The quantizer's.
    used: list[Tensor] = field(default_factory=list)  # The codes come first.

    def name_of(self, member: str) -> str:
        """Spell a member's whole name. Its "weight" stands for the weight, whatever its name."""
        if member.startswith("weight"):
            return self.name + member.removeprefix("weight")
        return self.name.removesuffix("weight") + member

    def get(self, member: str) -> Tensor | None:
        return self.tensors.get(self.name_of(member))

    def take(self, member: str, dtypes: Sequence[DType], shape: Shape | int | None = None) -> Array:
        """Use a member, which must be of these dtypes, and of this shape or number of axes."""
        if not (tensor := self.get(member)):
            raise self.damaged(f"{self.name_of(member)!r} is missing")
        fits = shape in (None, tensor.shape, len(tensor.shape)) and 0 not in tensor.shape
        if tensor.dtype not in dtypes or not fits:
            raise self.damaged(f"{tensor.name!r} cannot be {tensor.dtype} {list(tensor.shape)}")
        self.used.append(tensor)
        return tensor.array

    def read(self, member: str, dtypes: Sequence[DType]) -> Any:
        """Use a small member that says how the others are stored, and return its values."""
        if prod(self.take(member, dtypes).shape) > _LONGEST_STATE:
            raise self.damaged(f"{self.name_of(member)!r} is too long")
        return self.used[-1].numpy()

    def damaged(self, fault: str) -> Error:
        return DamagedError(
            f"Cannot dequantize {self.name.removesuffix('.weight')!r}: {fault}. Check that the "
            "checkpoint is complete, and that the quantization_config in its config is its own."
        )


def by_ending(pattern: str, in_floats: str = "weight") -> Find:
    """Make a `find` for names that end in this pattern. The weight has `in_floats` in its place."""
    search = re.compile(rf"(?:{pattern})\Z").search
    return lambda name, _: name[: found.start()] + in_floats if (found := search(name)) else None

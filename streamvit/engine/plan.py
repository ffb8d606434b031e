"""The plan: the offset of every byte of the output, known before the first is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from streamvit.formats.base import Data, Late, Segment, size_of
from streamvit.lazy import boxes
from streamvit.lazy.storage import Extents
from streamvit.lazy.workspace import Source
from streamvit.sizes import MIB
from streamvit.tensor import Tensor

# A journal counts units, so to change these is to change its format.
UNIT = 128 * MIB
_UNIT_THICKNESS = 2048  # Keeps the reads of a transposed source a few pages long.


@dataclass(frozen=True, slots=True)
class Placement:
    tensor: Tensor
    extents: Extents


@dataclass(frozen=True, slots=True)
class Unit:
    """A box of a tensor. Unlike a slab, it depends on the plan alone."""

    placement: Placement
    box: boxes.Box

    @property
    def size(self) -> int:
        return prod(boxes.shape_of(self.box)) * self.placement.tensor.dtype.size


@dataclass(frozen=True)
class PlannedFile:
    name: str
    size: int
    literals: Sequence[tuple[int, bytes]]
    placements: Sequence[Placement]  # In the order of their offsets.
    late: Sequence[tuple[int, Late]]

    def units(self) -> Iterator[Unit]:
        for placement in self.placements:
            array = placement.tensor.array
            box, capacity = boxes.whole(array.shape), UNIT // array.dtype.size
            for part in boxes.cover(box, capacity, array.fast_axis, _UNIT_THICKNESS):
                yield Unit(placement, part)


Plan = Sequence[PlannedFile]


def tensors_of(plan: Plan) -> Iterator[Tensor]:
    return (placement.tensor for file in plan for placement in file.placements)


def sources_of(plan: Plan) -> Iterator[Source]:
    return (source for tensor in tensors_of(plan) for source in tensor.array.sources())


def plan_file(name: str, segments: Sequence[Segment]) -> PlannedFile:
    literals, late = [], []
    pieces: dict[str, tuple[Tensor, list[tuple[int, int]]]] = {}
    offset = 0
    for segment in segments:
        match segment:
            case bytes():
                literals.append((offset, segment))
            case Late():
                late.append((offset, segment))
            case Data(tensor, size):
                pieces.setdefault(tensor.name, (tensor, []))[1].append((offset, size))
        offset += size_of(segment)
    placements = [Placement(tensor, Extents.of(places)) for tensor, places in pieces.values()]
    return PlannedFile(name, offset, literals, placements, late)

"""The plan: the offset of every byte of the output, known before the first is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamvit.formats.base import Data, Late, Segment, size_of
from streamvit.lazy.encoded import Encoded
from streamvit.lazy.storage import Extents
from streamvit.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Placement:
    tensor: Tensor
    extents: Extents

    def encodings(self) -> Iterator[Encoded]:
        return (each for each in self.tensor.array.sources() if isinstance(each, Encoded))


@dataclass(frozen=True)
class PlannedFile:
    name: str
    size: int
    literals: Sequence[tuple[int, bytes]]
    placements: Sequence[Placement]  # In the order of their offsets.
    late: Sequence[tuple[int, Late]]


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

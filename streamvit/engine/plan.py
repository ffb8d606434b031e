"""The plan: the offset of every byte of the output, known before the first is written."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from hashlib import blake2b
from itertools import chain, count, repeat
from json import JSONEncoder
from math import prod
from typing import Any

import numpy as np

from streamvit import __version__
from streamvit.errors import changed_error
from streamvit.formats import Late, Segment, size_of
from streamvit.io.extents import Extents
from streamvit.io.files import File, files_of
from streamvit.io.workspace import Storage
from streamvit.sizes import MIB
from streamvit.tensor import Tensor, boxes

UNIT = 128 * MIB  # What a journal counts in.
_THICKNESS = 2048  # Of a unit. It keeps the reads of a transposed source a few pages long.

Stamps = Mapping[File, str]


@dataclass(frozen=True, slots=True)
class Placement:
    tensor: Tensor
    place: int | Extents  # Its offset, unless the format cuts it into pieces.

    @property
    def extents(self) -> Extents:
        return Extents.at(self.place, self.tensor.nbytes)


@dataclass(frozen=True, slots=True)
class Unit:
    """A box of a tensor, or of a pair to compare. Unlike a slab, it depends on the plan alone."""

    tensors: tuple[Tensor, ...]
    box: boxes.Box
    number: int  # In its file, or in its comparison.
    place: int | Extents = 0  # Of its tensor, in that file.

    @property
    def extents(self) -> Extents:
        return Extents.at(self.place, self.tensors[0].nbytes)

    @property
    def size(self) -> int:
        return prod(boxes.shape_of(self.box)) * self.tensors[0].dtype.size


@dataclass(frozen=True)
class PlannedFile:
    name: str
    size: int
    literals: Sequence[tuple[int, bytes]]
    placements: Sequence[Placement]  # In the order of their offsets.
    late: Sequence[tuple[int, Late]]

    def units(self) -> Iterator[Unit]:
        numbers = count()
        for placement in self.placements:
            tensor = placement.tensor
            array, box = tensor.array, boxes.whole(tensor.shape)
            pieces: Iterable[boxes.Box] = [box]
            if not 0 < tensor.nbytes <= UNIT:
                pieces = boxes.cover(box, UNIT // array.dtype.size, array.fast_axis, _THICKNESS)
            for piece in pieces:
                yield Unit((tensor,), piece, next(numbers), placement.place)


Plan = Sequence[PlannedFile]


def tensors_of(plan: Plan) -> Iterator[Tensor]:
    return (placement.tensor for file in plan for placement in file.placements)


def storages_of(plan: Plan) -> Iterator[Storage]:
    return (each for tensor in tensors_of(plan) for each in tensor.array.storages())


def plan_file(name: str, segments: Sequence[Segment]) -> PlannedFile:
    literals, late = [], []
    placements: list[Placement] = []
    pieces: dict[str, tuple[int, list[tuple[int, int]]]] = {}  # With its place among those.
    offset = 0
    for segment in segments:
        if isinstance(segment, bytes):
            literals.append((offset, segment))
        elif isinstance(segment, Late):
            late.append((offset, segment))
        elif isinstance(segment, Tensor):
            placements.append(Placement(segment, offset))
        elif segment.size == segment.tensor.nbytes:
            placements.append(Placement(segment.tensor, offset))
        else:
            number, places = pieces.setdefault(segment.tensor.name, (len(placements), []))
            if not places:
                placements.append(Placement(segment.tensor, offset))
            places.append((offset, segment.size))
        offset += size_of(segment)
    for number, places in pieces.values():
        placements[number] = Placement(placements[number].tensor, Extents.of(places))
    return PlannedFile(name, offset, literals, placements, late)


def stamp_sources(plan: Plan) -> Stamps:
    return {file: file.stamp() for file in files_of(storages_of(plan))}


def check_unchanged(stamps: Stamps) -> None:
    for file, stamp in stamps.items():
        if file.stamp() != stamp:
            raise changed_error(file)


def digest_of(plan: Plan, stamps: Stamps, *, with_tools: bool = False) -> str:
    """Hash all that decides the output's bytes: the layout, each tensor's making, the sources.

    The release is among those, so no digest needs to mean the same in the next one.

    A journal's is `with_tools`, such as ggml's library, since a file must be made by one alone.
    A file that is finished stays good when those are upgraded.
    """
    digest = blake2b(__version__.encode(), digest_size=32)
    encoder = JSONEncoder(check_circular=False, default=partial(_as_json, stamps, with_tools))
    for file in plan:
        head = file.name, file.size, len(file.literals), len(file.placements)
        tensors = ((each.tensor.name, each.tensor.array, each.place) for each in file.placements)
        for node in chain([head], file.literals, tensors):
            digest.update(encoder.encode(node).encode())
    return digest.hexdigest()


def _as_json(stamps: Stamps, with_tools: bool, node: Any) -> object:
    """Put an array, or an argument of one, in the types that JSON has."""
    match node:
        case File():
            return stamps.get(node)
        case bytes():
            return blake2b(node, digest_size=32).hexdigest()
        case range():
            return node.start, node.stop, node.step
        case np.ndarray():
            return node.shape, node.tobytes()
    name, digested = _digested_of(node.__class__, with_tools)
    return name, *map(getattr, repeat(node), digested)


@cache
def _digested_of(kind: Any, with_tools: bool) -> tuple[str, list[str]]:
    """Return a dataclass's full name, and those of its fields that go into a digest."""
    names = [
        each.name
        for each in fields(kind)
        if each.metadata.get("digested", True) or (with_tools and each.metadata.get("tool"))
    ]
    return f"{kind.__module__}.{kind.__qualname__}", names

"""The plan: the offset of every byte of the output, known before the first is written."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from hashlib import blake2b
from itertools import count, repeat
from math import prod
from types import NoneType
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
_UNIT_THICKNESS = 2048  # Keeps the reads of a transposed source a few pages long.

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
    placement: Placement | None = None  # In that file.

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
                pieces = boxes.cover(
                    box, UNIT // array.dtype.size, array.fast_axis, _UNIT_THICKNESS
                )
            for piece in pieces:
                yield Unit((tensor,), piece, next(numbers), placement)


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
    spell = _speller(stamps, with_tools)
    for file in plan:
        # As `spell` would have a tuple of these four, but in pieces.
        digest.update(b"".join(map(spell, (4, file.name, file.size, len(file.literals)))))
        for offset, literal in file.literals:
            digest.update(b"%s%s%d:" % (spell(2), spell(offset), len(literal)))
            digest.update(literal)
        digest.update(spell(len(file.placements)))
        for each in file.placements:
            digest.update(spell((each.tensor.name, each.tensor.array, each.extents)))
    return digest.hexdigest()


def _speller(stamps: Stamps, with_tools: bool) -> Callable[[Any], bytes]:
    """Make a function that spells arrays and their arguments as bytes, without ambiguity."""

    def spell(node: Any) -> bytes:
        return speller_of(node.__class__)(node)

    def token(text: bytes) -> bytes:
        return b"%d:%s" % (len(text), text)

    @lru_cache(maxsize=1024, typed=True)
    def plain(node: object) -> bytes:
        return token(str(node).encode(errors="surrogatepass"))

    @cache
    def speller_of(kind: Any) -> Callable[[Any], bytes]:
        if issubclass(kind, bytes):
            return token
        if issubclass(kind, float):  # A cache would take -0.0 for 0.0.
            return lambda node: plain(str(node))
        if issubclass(kind, str | int | NoneType):
            return plain
        if issubclass(kind, tuple | list):
            return lambda node: plain(len(node)) + b"".join(map(spell, node))
        if kind is range:
            return lambda node: spell((node.start, node.stop, node.step))
        if kind is File:
            return lambda node: plain(stamps.get(node))
        if issubclass(kind, np.ndarray):
            return lambda node: spell((node.shape, node.tobytes()))
        name = plain(f"{kind.__module__}.{kind.__qualname__}")
        if hasattr(kind, "digested"):
            return lambda node: name + spell(node.digested())
        names = [
            each.name
            for each in fields(kind)
            if each.metadata.get("digested", True) or (with_tools and each.metadata.get("tool"))
        ]
        return lambda node: name + b"".join(map(spell, map(getattr, repeat(node), names)))

    return spell

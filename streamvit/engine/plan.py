"""The plan: the offset of every byte of the output, known before the first is written."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from hashlib import blake2b
from itertools import count
from math import prod
from typing import Any

import numpy as np

from streamvit.errors import changed_error
from streamvit.formats import Data, Late, Segment, size_of
from streamvit.io.files import Extents, File, files_of
from streamvit.io.workspace import Storage
from streamvit.sizes import MIB
from streamvit.tensor import Tensor, boxes

# A journal counts units, so to change these is to change its format.
UNIT = 128 * MIB
_UNIT_THICKNESS = 2048  # Keeps the reads of a transposed source a few pages long.

# Journals and batch ledgers hold digests, so a change to one needs a new version, beside the older.
DIGEST_VERSION = 2
# Version 1 named no operation. These are all that it knew, so any other must keep its name.
_UNNAMED_IN_VERSION_1 = {
    *("stride", "join", "cast", "flatten", "adjust", "resample", "constant"),
    *("file", "header", "decode"),
}

Stamps = Mapping[File, str]


@dataclass(frozen=True, slots=True)
class Placement:
    tensor: Tensor
    extents: Extents


@dataclass(frozen=True, slots=True)
class Unit:
    """A box of a tensor, or of a pair to compare. Unlike a slab, it depends on the plan alone."""

    tensors: tuple[Tensor, ...]
    box: boxes.Box
    number: int  # In its file, or in its comparison.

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
        for tensor in (placement.tensor for placement in self.placements):
            array = tensor.array
            box, capacity = boxes.whole(array.shape), UNIT // array.dtype.size
            for part in boxes.cover(box, capacity, array.fast_axis, _UNIT_THICKNESS):
                yield Unit((tensor,), part, next(numbers))


Plan = Sequence[PlannedFile]


def tensors_of(plan: Plan) -> Iterator[Tensor]:
    return (placement.tensor for file in plan for placement in file.placements)


def storages_of(plan: Plan) -> Iterator[Storage]:
    return (each for tensor in tensors_of(plan) for each in tensor.array.storages())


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


def stamp_sources(plan: Plan) -> Stamps:
    return {file: file.stamp() for file in files_of(storages_of(plan))}


def check_unchanged(stamps: Stamps) -> None:
    for file, stamp in stamps.items():
        if file.stamp() != stamp:
            raise changed_error(file)


def digest_of(plan: Plan, stamps: Stamps, version: int = DIGEST_VERSION) -> str:
    """Of all that decides the output's bytes: the layout, each tensor's making, the sources."""
    digest = blake2b(digest_size=32)
    unnamed = _UNNAMED_IN_VERSION_1 if version == 1 else set()
    for file in plan:
        placed = [(each.tensor.name, each.tensor.array, each.extents) for each in file.placements]
        for token in _tokens((file.name, file.size, file.literals, placed), stamps, unnamed):
            digest.update(b"%d:%s" % (len(token), token))
    return digest.hexdigest()


def _tokens(node: Any, stamps: Stamps, unnamed: Set[str]) -> Iterator[bytes]:
    """No name of a class or a field is among them, so that a digest outlives a renaming."""
    match node:
        case bytes():
            yield node
        case str() | int() | float() | None:
            yield str(node).encode(errors="surrogatepass")
        case tuple() | list():
            yield b"%d" % len(node)
            for item in node:
                yield from _tokens(item, stamps, unnamed)
        case range():
            yield from _tokens((node.start, node.stop, node.step), stamps, unnamed)
        case File():
            yield from _tokens(stamps.get(node), stamps, unnamed)
        case np.ndarray():
            yield from _tokens((node.shape, node.tobytes()), stamps, unnamed)
        case _:
            # Arrays and storages are what has `storages`. The rest are their plain arguments.
            if hasattr(node, "storages") and node.operation not in unnamed:
                yield node.operation.encode()
            yield b"%d" % len(fields(node))
            for each in fields(node):
                if each.metadata.get("digested", True):
                    yield from _tokens(getattr(node, each.name), stamps, unnamed)

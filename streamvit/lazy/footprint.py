"""Which bytes of remote files some arrays read, and which of them must be held to be read once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from streamvit.lazy.adjusted import Adjusted
from streamvit.lazy.arrays import Array, Cast, Flattened, Joined, Strided
from streamvit.lazy.storage import FileBytes
from streamvit.lazy.workspace import Source
from streamvit.remote.fetcher import Region
from streamvit.remote.paths import RemotePath


@dataclass(frozen=True, slots=True)
class _Use:
    part: range
    name: str
    is_in_order: bool


def regions_to_hold(arrays: Mapping[str, Array]) -> dict[str, set[Region]]:
    """For each array that reads out of order, or shares bytes with another."""
    uses: dict[RemotePath, list[_Use]] = defaultdict(list)
    for name, array in arrays.items():
        found = list(_stretches(array))
        # One part that is out of order changes the shape of every part's slabs.
        is_in_order = all(each for _, each in found)
        for region, _ in found:
            uses[region.path].append(_Use(region.part, name, is_in_order))

    regions = defaultdict(set)
    for path, listed in uses.items():
        for part, overlapping in _merged(listed):
            if len(overlapping) > 1 or not overlapping[0].is_in_order:
                for use in overlapping:
                    regions[use.name].add(Region(path, part))
    return dict(regions)


def _merged(uses: list[_Use]) -> Iterator[tuple[range, list[_Use]]]:
    group: list[_Use] = []
    stop = 0
    for use in sorted(uses, key=lambda use: use.part.start):
        if group and use.part.start >= stop:
            yield range(group[0].part.start, stop), group
            group = []
        group.append(use)
        stop = max(stop, use.part.stop)
    yield range(group[0].part.start, stop), group


def _stretches(array: Array) -> Iterator[tuple[Region, bool]]:
    """Each with whether slabs read it once and without gaps."""
    match array:
        case Joined(parts):
            for part in parts:
                yield from _stretches(part)
        case Cast(inner):
            yield from _stretches(inner)
        case Strided(source, dtype, shape, strides, offset) if 0 not in shape:
            count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            span = range(offset * dtype.size, (offset + count) * dtype.size)
            for region, is_in_order in _stretches_of(source, span):
                yield region, is_in_order and array.is_contiguous


def _stretches_of(source: Source, span: range) -> Iterator[tuple[Region, bool]]:
    match source:
        case FileBytes(file, extents):
            for offset, part in extents.locate(span.start, len(span)):
                if isinstance(file.path, RemotePath):
                    yield Region(file.path, range(offset, offset + part.stop - part.start)), True
        case Adjusted(inner):
            yield from _stretches_of(inner, span)
        case Flattened(array):
            yield from _stretches(array)
        case _:
            for each in source.sources():
                if isinstance(each, FileBytes):
                    yield from (
                        (found, False) for found, _ in _stretches_of(each, range(each.size))
                    )

"""What a series of arrays reads of its files, and what those reads share.

They share one decoder, and the data of remote files, of which no byte may be fetched twice.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Self

from streamvit.io.compression import encodings_of
from streamvit.io.files import File, FileBytes, are_remote
from streamvit.io.remote.fetcher import Fetcher, Region
from streamvit.io.remote.paths import RemotePath
from streamvit.io.workspace import Buffer, Decoder, Storage, Workspace
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Adjusted, Array, Cast, Flattened, Joined, Strided
from streamvit.tensor.computed import Computed


class Reader:
    """The arrays are begun in their order. Scratch files go in `folder`, or the system's own."""

    def __init__(
        self,
        arrays: Iterable[tuple[str, Array]],
        folder: Path | None = None,
        stopping: threading.Event | None = None,
    ) -> None:
        self.fetcher = Fetcher(folder, stopping)
        self._decoder = Decoder(folder, self.fetcher)
        self._current: str | None = None
        remote, encoded = {}, []
        for name, array in arrays:
            storages = list(array.storages())
            if are_remote(storages):
                remote[name] = array
            if any(encodings_of(storages)):
                encoded.append(name)
        self._regions = _regions_to_hold(remote)
        self._taking_turns = {*self._regions, *encoded}
        self._places = {name: place for place, name in enumerate(remote)}
        self._last_uses = {
            region: self._places[name] for name in remote for region in self._regions.get(name, ())
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._decoder.close()
        self.fetcher.close()

    def takes_turns(self, name: str) -> bool:
        """Must the reads of this array, and of all like it, come one after another?"""
        return name in self._taking_turns

    def workspace(self, name: str, memory: Buffer) -> Workspace:
        """For one read of an array. In a turn, it first makes the scratch files this array's."""
        if name != self._current and self.takes_turns(name):
            self._decoder.forget()
            place = self._places.get(name, 0)
            self.fetcher.hold(
                self._regions.get(name, ()), lambda each: self._last_uses[each] >= place
            )
            self._current = name
        return Workspace(memory, self._decoder, self.fetcher)

    def drop_stream(self) -> None:
        """After it has failed, as it would give no more."""
        self._decoder.close()


def read_together(arrays: Iterable[Array], memory: Buffer) -> Buffer | None:
    """Their bytes in a row, with one read for all that are neighbours in a file.

    None unless each lies in a local file just as it is.
    """
    stretches: list[tuple[File, range]] = []
    for array in arrays:
        if not (found := stored_bytes(array)):
            return None
        for file, span in found:
            if stretches and stretches[-1][0] is file and stretches[-1][1].stop == span.start:
                span = range(stretches.pop()[1].start, span.stop)
            stretches.append((file, span))
    if any(file.is_remote for file, _ in stretches):
        return None
    size = 0
    for file, own in groupby(stretches, itemgetter(0)):
        with file.open() as read:
            for _, span in own:
                read(span.start, memory[size : size + len(span)].data)
                size += len(span)
    return memory[:size]


def stored_bytes(array: Array) -> list[tuple[File, range]] | None:
    """The stretches of files that hold the array as it is, in C order. None if it needs work."""
    match array:
        case Strided(FileBytes() as data, dtype, shape, _, offset) if array.is_contiguous:
            start, size = offset * dtype.size, prod(shape) * dtype.size
            if isinstance(data.place, int) and size:
                return [(data.file, range(data.place + start, data.place + start + size))]
            return [(data.file, span) for span in data.extents.spans(start, size)]
        case Strided(Flattened(inner), _, shape, _, offset) if len(inner.shape) == 1:
            run = inner.crop((range(offset, offset + prod(shape)),))
            return stored_bytes(run) if array.is_contiguous else None
        case Joined(parts, axis) if prod(array.shape[:axis]) == 1:
            found = [stored_bytes(part) for part in parts]
            return None if None in found else [each for part in found for each in part or ()]
    return None


@dataclass(frozen=True, slots=True)
class _Use:
    part: range
    name: str
    is_in_order: bool


def _regions_to_hold(arrays: Mapping[str, Array]) -> dict[str, set[Region]]:
    """The remote bytes of each array that reads out of order, or shares some with another."""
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
        case Computed(kernel):
            inputs = kernel.inputs(boxes.whole(kernel.shape))
            yield from ((region, False) for each in inputs for region, _ in _stretches(each))
        case Strided(storage, dtype, shape, strides, offset) if 0 not in shape:
            count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            span = range(offset * dtype.size, (offset + count) * dtype.size)
            for region, is_in_order in _stretches_of(storage, span):
                yield region, is_in_order and array.is_contiguous


def _stretches_of(storage: Storage, span: range) -> Iterator[tuple[Region, bool]]:
    match storage:
        case FileBytes(file=file, extents=extents):
            for part in extents.spans(span.start, len(span)):
                if isinstance(file.path, RemotePath):
                    yield Region(file.path, part), True
        case Adjusted(inner):
            yield from _stretches_of(inner, span)
        case Flattened(array):
            yield from _stretches(array)
        case _:
            for each in storage.storages():
                if isinstance(each, FileBytes):
                    yield from (
                        (found, False) for found, _ in _stretches_of(each, range(each.size))
                    )

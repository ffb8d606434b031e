"""What a series of arrays reads of its files, and what those reads share.

They share one decoder, and the data of remote files, of which no byte may be fetched twice.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from streamvit.io.compression import encodings_of
from streamvit.io.files import FileBytes, are_remote
from streamvit.io.remote.fetcher import Fetcher, Region
from streamvit.io.remote.paths import RemotePath
from streamvit.io.workspace import Buffer, Decoder, Storage, Workspace
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Adjusted, Array, Flattened, Strided, leaves_of
from streamvit.tensor.computed import Computed


class Reader(AbstractContextManager["Reader"]):
    """Serves the reads of arrays that are begun in their order, with scratch files in `folder`."""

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

    def __exit__(self, *exception: object) -> None:
        self._decoder.close()
        self.fetcher.close()

    def takes_turns(self, name: str) -> bool:
        """Must the reads of this array, and of all like it, come one after another?"""
        return name in self._taking_turns

    def workspace(self, name: str, memory: Buffer) -> Workspace:
        """Make the workspace for one read. In a turn, the array first gets the scratch files."""
        if name != self._current and self.takes_turns(name):
            self._decoder.forget()
            place = self._places.get(name, 0)
            self.fetcher.hold(
                self._regions.get(name, ()), lambda each: self._last_uses[each] >= place
            )
            self._current = name
        return Workspace(memory, self._decoder, self.fetcher)

    def drop_stream(self) -> None:
        """Close the decoder's stream after it has failed, as it would give no more."""
        self._decoder.close()


@dataclass(frozen=True, slots=True)
class _Use:
    span: range
    name: str
    is_in_order: bool


def _regions_to_hold(arrays: Mapping[str, Array]) -> dict[str, set[Region]]:
    """Find the remote bytes of each array that reads out of order, or shares some with another."""
    uses: dict[RemotePath, list[_Use]] = defaultdict(list)
    for name, array in arrays.items():
        found = list(_stretches(array))
        # One stretch that is out of order changes the shape of the slabs of all.
        is_in_order = all(each for _, each in found)
        for region, _ in found:
            uses[region.path].append(_Use(region.span, name, is_in_order))

    regions = defaultdict(set)
    for path, listed in uses.items():
        for span, overlapping in _merged(listed):
            if len(overlapping) > 1 or not overlapping[0].is_in_order:
                for use in overlapping:
                    regions[use.name].add(Region(path, span))
    return dict(regions)


def _merged(uses: list[_Use]) -> Iterator[tuple[range, list[_Use]]]:
    group: list[_Use] = []
    stop = 0
    for use in sorted(uses, key=lambda use: use.span.start):
        if group and use.span.start >= stop:
            yield range(group[0].span.start, stop), group
            group = []
        group.append(use)
        stop = max(stop, use.span.stop)
    yield range(group[0].span.start, stop), group


def _stretches(array: Array) -> Iterator[tuple[Region, bool]]:
    """Yield the remote regions of an array, each with whether slabs read it once and in order."""
    for leaf in leaves_of(array):
        match leaf:
            case Computed(kernel):
                inputs = kernel.inputs(boxes.whole(kernel.shape))
                yield from ((region, False) for each in inputs for region, _ in _stretches(each))
            case Strided(storage, dtype, shape, strides, offset) if 0 not in shape:
                count = boxes.span_of(shape, strides)
                span = range(offset * dtype.size, (offset + count) * dtype.size)
                for region, is_in_order in _stretches_of(storage, span):
                    yield region, is_in_order and leaf.is_contiguous


def _stretches_of(storage: Storage, span: range) -> Iterator[tuple[Region, bool]]:
    match storage:
        case FileBytes(file=file, extents=extents):
            for stretch in extents.spans(span.start, len(span)):
                if isinstance(file.path, RemotePath):
                    yield Region(file.path, stretch), True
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

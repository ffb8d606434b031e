"""The data of remote files for one run, with no byte fetched twice.

Most goes straight into its reader's buffer. What is read out of order, or more than once, is held
in a scratch file meanwhile. The CRC of every range is noted, so a checksum needs no second pass.
"""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from zlib_ng import zlib_ng

from streamvit.io.remote.paths import RemotePath, writing_into
from streamvit.io.system import read_at, scratch_file, using_scratch, write_at


@dataclass(frozen=True, slots=True)
class Region:
    path: RemotePath
    span: range


@dataclass(frozen=True, slots=True)
class _Held:
    region: Region
    scratch: IO[bytes]
    offset: int

    def place_of(self, offset: int) -> int:
        """Find where a byte of the remote file lies in the scratch file."""
        return self.offset + offset - self.region.span.start


class Fetcher:
    """Reads the data of remote files. Any thread may read, and one at a time may `hold`."""

    def __init__(self, folder: Path | None = None, stopping: threading.Event | None = None) -> None:
        self._folder = folder
        self._stopping = stopping
        self._held: dict[RemotePath, list[_Held]] = {}  # In the order of their bytes.
        self._crcs: dict[RemotePath, dict[int, tuple[int, int]]] = defaultdict(dict)

    def close(self) -> None:
        self.hold([], lambda region: False)

    def read(self, path: RemotePath, offset: int, out: memoryview) -> None:
        nearest = _last_from(self._held.get(path, []), offset)
        if nearest and offset + len(out) <= nearest.region.span.stop:
            with using_scratch(self._folder):
                read_at(nearest.scratch.fileno(), nearest.place_of(offset), out)
        else:
            self._fetch(path, [range(offset, offset + len(out))], writing_into(out, offset))

    def hold(self, regions: Collection[Region], is_wanted: Callable[[Region], bool]) -> None:
        """Free what is no longer wanted, and then fetch these regions, unless they are held."""
        before = [each for held in self._held.values() for each in held]
        staying = [each for each in before if is_wanted(each.region)]
        self._index(staying)
        for scratch in {each.scratch for each in before} - {each.scratch for each in staying}:
            scratch.close()
        if missing := set(regions).difference(each.region for each in staying):
            with using_scratch(self._folder):
                self._spill(missing, staying)

    def _spill(self, regions: Collection[Region], staying: Sequence[_Held]) -> None:
        scratch, size = scratch_file(self._folder), 0
        added: dict[RemotePath, list[_Held]] = defaultdict(list)
        for region in sorted(regions, key=lambda region: region.span.start):
            added[region.path].append(_Held(region, scratch, size))
            size += len(region.span)
        try:
            for path, held in added.items():
                self._fetch(path, [each.region.span for each in held], _writing_to(held))
        except BaseException:
            scratch.close()
            raise
        self._index([*staying, *(each for held in added.values() for each in held)])

    def _index(self, held: Sequence[_Held]) -> None:
        index = defaultdict(list)
        for each in sorted(held, key=lambda each: each.region.span.start):
            index[each.region.path].append(each)
        self._held = index

    def _fetch(
        self, path: RemotePath, spans: Sequence[range], put: Callable[[int, bytes], None]
    ) -> None:
        crcs: dict[range, int] = defaultdict(int)

        def deliver(span: range, offset: int, data: bytes) -> None:
            put(offset, data)
            crcs[span] = zlib_ng.crc32(data, crcs[span])

        path.download(spans, deliver, self._stopping)
        self._crcs[path].update({span.start: (len(span), crc) for span, crc in crcs.items()})

    def crc(self, path: RemotePath, span: range) -> int:
        """Compute the CRC-32 of a span, and fetch only the bytes that no read has asked for."""
        noted, crc, position = self._crcs[path], 0, span.start
        while position < span.stop:
            if position not in noted or position + noted[position][0] > span.stop:
                stop = min((each for each in list(noted) if each > position), default=span.stop)
                self._fetch(path, [range(position, min(stop, span.stop))], lambda *_: None)
            size, following = noted[position]
            crc, position = zlib_ng.crc32_combine(crc, following, size), position + size
        return crc


def _last_from(held: Sequence[_Held], offset: int) -> _Held | None:
    """Find the last held region that starts at `offset` or before it."""
    place = bisect_right(held, offset, key=lambda each: each.region.span.start)
    return held[place - 1] if place else None


def _writing_to(held: Sequence[_Held]) -> Callable[[int, bytes], None]:
    def put(offset: int, data: bytes) -> None:
        nearest = _last_from(held, offset)
        assert nearest  # Only their own bytes are fetched.
        write_at(nearest.scratch.fileno(), nearest.place_of(offset), data)

    return put

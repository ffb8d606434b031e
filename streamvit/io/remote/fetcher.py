"""The data of remote files for one run, with no byte fetched twice.

Most goes straight into its reader's buffer. What is read out of order, or more than once, is held
in a scratch file meanwhile. The CRC of every range is noted, so a checksum needs no second pass.
"""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from zlib_ng import zlib_ng

from streamvit.io.remote.paths import RemotePath, put_into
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
        if place := _place_of(self._held.get(path, []), offset, len(out)):
            with using_scratch(self._folder):
                read_at(*place, out)
        else:
            self._fetch(path, [range(offset, offset + len(out))], partial(put_into, out, offset))

    def hold(self, regions: Collection[Region], is_wanted: Callable[[Region], bool]) -> None:
        """Free what is no longer wanted, and then fetch these regions, unless they are held."""
        before = [each for held in self._held.values() for each in held]
        staying = [each for each in before if is_wanted(each.region)]
        self._held = _by_path(staying)
        for scratch in {each.scratch for each in before} - {each.scratch for each in staying}:
            scratch.close()
        if missing := set(regions).difference(each.region for each in staying):
            with using_scratch(self._folder):
                self._held = _by_path(staying + self._spill(missing))

    def _spill(self, regions: Collection[Region]) -> list[_Held]:
        scratch, size, added = scratch_file(self._folder), 0, []
        for region in sorted(regions, key=lambda region: region.span.start):
            added.append(_Held(region, scratch, size))
            size += len(region.span)
        try:
            for path, held in _by_path(added).items():
                self._fetch(path, [each.region.span for each in held], partial(_write, held))
        except BaseException:
            scratch.close()
            raise
        return added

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


def _by_path(held: Sequence[_Held]) -> dict[RemotePath, list[_Held]]:
    index = defaultdict(list)
    for each in sorted(held, key=lambda each: each.region.span.start):
        index[each.region.path].append(each)
    return index


def _place_of(held: Sequence[_Held], offset: int, size: int = 0) -> tuple[int, int] | None:
    """Find the scratch file's descriptor and the offset in it, if these bytes are held."""
    count = bisect_right(held, offset, key=lambda each: each.region.span.start)
    if count and offset + size <= (last := held[count - 1]).region.span.stop:
        return last.scratch.fileno(), last.offset + offset - last.region.span.start
    return None


def _write(held: Sequence[_Held], offset: int, data: bytes) -> None:
    place = _place_of(held, offset)
    assert place  # Only their own bytes are fetched.
    write_at(*place, data)

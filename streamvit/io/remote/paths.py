"""A path on a server, with as much of `pathlib.Path` as it takes to find a checkpoint."""

import os
import threading
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from operator import itemgetter
from pathlib import Path, PurePosixPath
from typing import TypeVar

from streamvit.errors import ExternalError, NotFoundError, changed_error
from streamvit.io.remote import Deliver, Pin, Store, Version
from streamvit.sizes import KIB, MIB

Result = TypeVar("Result")

HEADER_READ = 512  # What a parser gets at least. A torch file takes one such read for each tensor.
_LONGEST_READ_AHEAD = 256 * KIB
_RANGE = 2 * MIB
_MOST_CACHED = 16 * MIB  # Past this, a piece of header that is also data is fetched twice.
_OFFSET = itemgetter(0)


class HeaderCache:
    """The bytes that were fetched as headers, so that they need not be fetched again."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[tuple[int, bytes]]] = defaultdict(list)  # Sorted, and apart.
        self._room = _MOST_CACHED

    def add(self, key: str, offset: int, data: bytes) -> None:
        insort(self._pieces[key], (offset, data), key=_OFFSET)
        self._room -= len(data)

    def within(self, key: str, span: range) -> Iterator[tuple[int, bytes]]:
        pieces = self._pieces[key]
        first = max(bisect_right(pieces, span.start, key=_OFFSET) - 1, 0)
        for offset, data in pieces[first : bisect_left(pieces, span.stop, key=_OFFSET)]:
            start = max(offset, span.start)
            if inside := data[start - offset : span.stop - offset]:
                yield start, inside

    def gaps(self, key: str, span: range) -> Iterator[range]:
        position = span.start
        for offset, data in [*self.within(key, span), (span.stop, b"")]:
            if offset > position:
                yield range(position, offset)
            position = offset + len(data)

    def fitting(self, key: str, spans: Iterable[range]) -> Iterator[range]:
        """Yield what is missing of these sorted spans, each byte once, while there is room."""
        room, reached = self._room, 0
        for span in spans:
            for gap in self.gaps(key, range(max(span.start, reached), span.stop)):
                room -= len(gap)
                if room < 0:
                    return
                yield gap
            reached = max(reached, span.stop)

    def run_to(self, key: str, offset: int) -> int:
        """Count the bytes before `offset` that are kept without a gap, in the last few pieces."""
        pieces = self._pieces[key]
        last, start = bisect_right(pieces, offset, key=_OFFSET), offset
        for earlier, data in reversed(pieces[max(last - 8, 0) : last]):
            if earlier + len(data) < start:
                break
            start = earlier
        return offset - start


@dataclass(eq=False, repr=False)
class Site:
    """A store, and what it has said. Each file keeps the version that it was first found in."""

    store: Store
    versions: dict[str, Version | None] = field(default_factory=dict)
    listings: dict[str, Mapping[str, bool]] = field(default_factory=dict)
    pins: dict[str, Pin] = field(default_factory=dict)
    headers: HeaderCache = field(default_factory=HeaderCache)
    nonce: str = field(default_factory=lambda: os.urandom(8).hex())

    def ask(self, key: str, request: Callable[[str], Awaitable[Result]]) -> Result:
        from streamvit.io.remote.transfer import retrying, wait_for

        has_answered = bool(self.versions or self.listings)
        label = self.store.label(key)
        return wait_for(retrying(label, partial(request, key), has_answered=has_answered))


@dataclass(frozen=True, repr=False)
class RemotePath:
    site: Site
    key: PurePosixPath

    def __str__(self) -> str:
        return self.site.store.label(self.store_key)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.site, self.key / name)

    @property
    def store_key(self) -> str:
        """Its key as a `Store` takes it, which is empty for the root."""
        return "/".join(self.key.parts)

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.site, self.key.parent)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def absolute(self) -> "RemotePath":
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self._version(is_guess=True) is not None

    def is_dir(self) -> bool:
        siblings = self.site.listings.get(self.parent.store_key) if self.name else None
        if siblings:
            return siblings.get(self.name, False)
        return not self.is_file() and bool(self._names())

    def iterdir(self) -> Iterator["RemotePath"]:
        # A server's names are text, like a file's.
        return (self / name for name in self._names() if name not in ("", ".", ".."))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, _, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatchcase(path.name, first):
                yield from (path.glob(rest) if path.is_dir() else ()) if rest else [path]

    def _names(self) -> Mapping[str, bool]:
        site, key = self.site, self.store_key
        if key not in site.listings:
            site.listings[key] = site.ask(key, site.store.names)
        return site.listings[key]

    def _version(self, *, is_guess: bool) -> Version | None:
        versions = self.site.versions
        if self.store_key not in versions or not (is_guess or versions[self.store_key]):
            request = partial(self.site.store.version, is_guess=is_guess)
            versions[self.store_key] = self.site.ask(self.store_key, request)
        return versions[self.store_key]

    def version(self) -> Version:
        if found := self._version(is_guess=False):
            return found
        raise NotFoundError(f"Cannot read {self}: there is no such file. Check the address.")

    def _pin(self) -> Pin:
        return self.site.pins.setdefault(self.store_key, Pin(self.version()))

    def stamp(self) -> str:
        """Make a text that vouches for all that has been read, and holds no secret."""
        pin = self._pin()
        if pin.is_in_doubt:
            pin.is_in_doubt = False
            try:
                self.confirm()
            except BaseException:
                pin.is_in_doubt = True
                raise
        # Without a tag, no later run can trust this one's work.
        tag = next(iter(pin.version.tags.values()), self.site.nonce)
        return " ".join(filter(None, [f"{self} {pin.version.size} {tag}", pin.version.variant]))

    def confirm(self) -> None:
        """Ask the server whether the file is still in the version that was found first."""
        now = self.site.ask(self.store_key, partial(self.site.store.version, is_guess=False))
        if now is None:
            message = f"Cannot read {self}: it is no longer there. Put it back, and run again."
            raise ExternalError(message, kind="not-found")
        if now != self.version():
            raise changed_error(self)

    def download(
        self, spans: Sequence[range], deliver: Deliver, stopping: threading.Event | None = None
    ) -> None:
        """Deliver the spans, in ranges of a few MiB. What came with the headers is not fetched."""
        from streamvit.io.remote.transfer import download, wait_for

        site, key = self.site, self.store_key
        gaps = (gap for span in spans for gap in site.headers.gaps(key, span))
        if ranges := [gap[at : at + _RANGE] for gap in gaps for at in range(0, len(gap), _RANGE)]:
            wait_for(download(site.store, key, self._pin(), ranges, deliver), stopping)
        for span in spans:
            for offset, data in site.headers.within(key, span):
                deliver(range(offset, offset + len(data)), offset, data)

    def fetch_headers(self, spans: Iterable[range]) -> None:
        """Fetch these pieces of header together, as many as there is room for."""
        pieces: dict[range, bytearray] = defaultdict(bytearray)
        wanted = list(self.site.headers.fitting(self.store_key, spans))
        self.download(wanted, lambda span, _, data: pieces[span].extend(data))
        for span, data in pieces.items():
            self.site.headers.add(self.store_key, span.start, bytes(data))

    def read_header(self, offset: int, out: memoryview) -> None:
        """Read for a parser, and keep the bytes, since they may reach into a tensor's data."""
        span = range(offset, offset + len(out))
        if any(self.site.headers.gaps(self.store_key, span)):
            # A parser that goes on where it stopped gets more each time.
            run = self.site.headers.run_to(self.store_key, offset) if len(out) <= HEADER_READ else 0
            stop = max(span.stop, offset + min(run // 2, _LONGEST_READ_AHEAD))
            self.fetch_headers([range(offset, min(stop, self.version().size))])
        self.download([span], lambda _, start, data: put_into(out, offset, start, data))


Location = Path | RemotePath


def put_into(out: memoryview, offset: int, start: int, data: bytes) -> None:
    """Copy a file's bytes from `start` into a buffer that stands for those from `offset` on."""
    out[start - offset :][: len(data)] = data


def is_listed(path: Location) -> bool:
    """Tell whether its folder has it. A link to nothing counts."""
    return os.path.lexists(path) if isinstance(path, Path) else path.is_file()

"""What the reads of a series of arrays share: one decoder, and the data of remote files."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from streamvit.deferred import Buffer
from streamvit.lazy.arrays import Array
from streamvit.lazy.decoder import Decoder
from streamvit.lazy.encoded import encodings_of
from streamvit.lazy.footprint import regions_to_hold
from streamvit.lazy.storage import are_remote
from streamvit.lazy.workspace import Workspace
from streamvit.remote.fetcher import Fetcher


class Reader:
    """The arrays are begun in their order. Scratch files go in `folder`, or the system's own."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        folder: Path | None = None,
        stopping: threading.Event | None = None,
    ) -> None:
        self.fetcher = Fetcher(folder, stopping)
        self._decoder = Decoder(folder, self.fetcher)
        self._current: str | None = None
        remote = {name: each for name, each in arrays.items() if are_remote(each.sources())}
        self._regions = regions_to_hold(remote)
        encoded = (name for name, each in arrays.items() if any(encodings_of(each.sources())))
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

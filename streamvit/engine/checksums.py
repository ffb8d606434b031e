"""Verify a source's own checksums while its data is being written."""

from collections.abc import Sequence

from streamvit.engine.plan import Plan, sources_of, tensors_of
from streamvit.engine.workers import Workers
from streamvit.lazy.storage import Checksum, checksums_of
from streamvit.remote.fetcher import Fetcher


class _Alongside:
    """One thread reads a local file a second time, while the others write."""

    def __init__(self, checksums: Sequence[Checksum], passed: int, workers: Workers) -> None:
        self.passed = passed
        self._stopping = workers.stopping
        self._outcome = workers.submit(lambda: self._verify(checksums[passed:]))

    def _verify(self, checksums: Sequence[Checksum]) -> None:
        for checksum in checksums:
            checksum.verify(give_up=self._stopping.is_set)
            if self._stopping.is_set():
                return
            self.passed += 1

    def reach(self, name: str) -> None:
        if self._outcome.done():
            self.finish()

    def finish(self) -> None:
        self._outcome.result()


class _Behind:
    """Each checksum of a remote file waits for the last tensor that fetches its bytes."""

    def __init__(
        self, checksums: Sequence[Checksum], passed: int, plan: Plan, fetcher: Fetcher
    ) -> None:
        self.passed = passed
        self._checksums = checksums
        self._fetcher = fetcher
        self._places = {tensor.name: place for place, tensor in enumerate(tensors_of(plan))}
        self._last_uses = {
            checksum: place
            for place, tensor in enumerate(tensors_of(plan))
            for checksum in checksums_of(tensor.array.sources())
        }

    def reach(self, name: str) -> None:
        """All tensors before this one are written."""
        self._verify_before(self._places[name])

    def finish(self) -> None:
        self._verify_before(max(self._last_uses.values()) + 1)

    def _verify_before(self, place: int) -> None:
        while self.passed < len(self._checksums):
            checksum = self._checksums[self.passed]
            if self._last_uses[checksum] >= place:
                return
            checksum.verify(fetcher=self._fetcher)
            self.passed += 1


def checks_for(plan: Plan, passed: int, workers: Workers, fetcher: Fetcher) -> _Alongside | _Behind:
    """An earlier run has verified the first `passed`."""
    checksums = checksums_of(sources_of(plan))
    if any(checksum.file.is_remote for checksum in checksums):
        return _Behind(checksums, passed, plan, fetcher)
    return _Alongside(checksums, passed, workers)

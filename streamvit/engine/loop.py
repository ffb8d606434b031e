"""The one loop: cut tensors into slabs, hand them to a sink, and verify the source's checksums."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf, prod
from typing import Any, TypeVar

from streamvit.engine.budget import Budget
from streamvit.engine.plan import Unit
from streamvit.engine.sinks import Sink, Slab
from streamvit.engine.workers import Workers
from streamvit.errors import DamagedError
from streamvit.io.files import Checksum, checksums_of
from streamvit.io.workspace import Buffer, allocate
from streamvit.tensor import boxes, overflow_error
from streamvit.tensor.kernels import CastOverflowError
from streamvit.tensor.reader import Reader

Result = TypeVar("Result")

_LONGEST_RUN = 128
_FEWEST_RUNS = 512  # So that the threads share the work evenly.


@dataclass(frozen=True, slots=True)
class Progress:
    done: int
    total: int
    tensor: str
    resumed: int = 0  # The part of `done` that is an earlier run's.


OnProgress = Callable[[Progress], None]


def ignore(progress: Progress) -> None:
    pass


class _SlabOverflowError(Exception):
    """A cast overflowed in its `args`. The message needs a pass over them, once threads stop."""


def fill(sink: Sink[Result], budget: Budget, on_progress: OnProgress = ignore) -> None:
    done, total = sink.resumed, sum(tensor.nbytes for tensor in sink.sides[0])
    workers = Workers(budget, sink.device.allocate if sink.device else allocate, sink.stopping)
    readers = [
        Reader(((each.name, each.array) for each in side), sink.scratch_folder, workers.stopping)
        for side in sink.sides
    ]

    def take(slab: Slab, memory: Buffer) -> Result:
        try:
            with slab.turn or nullcontext():
                return sink.take(slab, memory)
        except CastOverflowError:
            raise _SlabOverflowError(*slab.unit.tensors) from None

    def take_all(slabs: Sequence[Slab], memory: Buffer) -> Sequence[Result]:
        are_small = len(slabs) > 1 and all(slab.is_whole and not slab.turn for slab in slabs)
        together = sink.take_together(slabs, memory) if are_small else None
        return together or [take(slab, memory) for slab in slabs]

    try:
        with ExitStack() as stack:
            sections = stack.enter_context(closing(sink.sections()))
            for reader in readers:
                stack.enter_context(reader)
            # The workers come last, so that they stop before anything closes under them.
            stack.enter_context(workers)
            checksums = _Checksums(sink, readers, workers)
            for units in sections:
                runs = _in_runs(_slabs(units, sink, readers, workers), sink)
                for slabs, outcome in workers.in_order(take_all, runs):
                    for slab, result in zip(slabs, outcome.result(), strict=True):
                        checksums.reach(slab.tensor.name)
                        sink.record(slab, result)
                        done += slab.size
                    on_progress(Progress(done, total, slabs[-1].tensor.name, sink.resumed))
            checksums.finish()
    except _SlabOverflowError as overflow:
        raise overflow_error(overflow.args, sink.scratch_folder, sink.overflow_remedy) from None


def _slabs(
    units: Iterable[Unit], sink: Sink[Result], readers: Sequence[Reader], workers: Workers
) -> Iterator[Slab]:
    for unit in units:
        first = unit.tensors[0]
        capacity = sink.slab_size // sum([tensor.dtype.size for tensor in unit.tensors])
        takes_turns = any(reader.takes_turns(first.name) for reader in readers)
        tiles: Iterable[tuple[boxes.Box, int]] = [(unit.box, count := prod(map(len, unit.box)))]
        if not 0 < count <= capacity:
            fast_axis = min(tensor.array.fast_axis for tensor in unit.tensors)
            found = boxes.tiles(first.shape, capacity, fast_axis, unit.box)
            tiles = ((box, prod(map(len, box))) for box in found)
        for box, count in tiles:
            turn = workers.next_turn() if takes_turns else None
            yield Slab(unit, box, readers, turn, count * first.dtype.size)


def _in_runs(slabs: Iterable[Slab], sink: Sink[Any]) -> Iterator[list[Slab]]:
    """Group small slabs, since to hand one to a thread costs more than its work does."""
    longest = min(len(sink.sides[0]) // _FEWEST_RUNS, _LONGEST_RUN)
    run, size = list[Slab](), 0
    for slab in slabs:
        if run and (len(run) >= longest or size + slab.size > sink.slab_size // 2):
            yield run
            run, size = [], 0
        run.append(slab)
        size += slab.size
    if run:
        yield run


class _Checksums:
    """The source's checksums, each of which is verified when the loop has come far enough.

    A worker reads a local file a second time, from the first tensor that the checksum covers. A
    remote one must not be, so there it waits for the last, and is put together from what was
    fetched. That is done at once, so that the next mark in the journal counts it.
    """

    def __init__(self, sink: Sink[Any], readers: Sequence[Reader], workers: Workers) -> None:
        self._sink = sink
        self._workers = workers
        self._running: deque[tuple[Callable[[], bool], Callable[[], None]]] = deque()
        due: dict[Checksum, tuple[int, Reader]] = {}
        for place, tensors in enumerate(zip(*sink.sides, strict=True)):
            for tensor, reader in zip(tensors, readers, strict=True):
                for checksum in checksums_of(tensor.array.storages()):
                    if checksum.file.is_remote:
                        due[checksum] = place + 1, reader
                    else:
                        due.setdefault(checksum, (0 if sink.checksums_first else place, reader))
        if not sink.verifies_checksums:
            due.clear()
        self._waiting = deque(islice(due.items(), sink.checksums_passed, None))
        self._places = {each.name: n for n, each in enumerate(sink.sides[0] if due else ())}
        if sink.checksums_first:
            self._advance(0, wait=True)

    def reach(self, name: str) -> None:
        """Go on verifying, now that all tensors before this one have been taken."""
        if self._waiting or self._running:
            self._advance(self._places[name], wait=False)

    def finish(self) -> None:
        self._advance(inf, wait=True)

    def _advance(self, place: float, *, wait: bool) -> None:
        while self._waiting and self._waiting[0][1][0] <= place:
            checksum, (_, reader) = self._waiting.popleft()
            verify = partial(checksum.verify, self._workers.stopping.is_set, reader.fetcher)
            job = None if checksum.file.is_remote else self._workers.submit(verify)
            self._running.append((job.done, job.result) if job else (lambda: True, verify))
        while self._running:
            is_ready, conclude = self._running[0]
            if not (wait or is_ready()):
                break
            self._running.popleft()
            try:
                conclude()
            except DamagedError as error:
                self._sink.on_damage(error)
            self._sink.checksums_passed += 1

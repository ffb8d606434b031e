"""Compare pairs of tensors, slab by slab."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod

from streamvit.deferred import Buffer
from streamvit.engine.budget import Budget
from streamvit.engine.progress import OnProgress, Progress
from streamvit.engine.slabs import TensorOverflowError, read_box
from streamvit.engine.workers import Turn, Workers
from streamvit.errors import DamagedError
from streamvit.lazy import boxes
from streamvit.lazy.deviation import Deviation, Tolerance, measure
from streamvit.lazy.reader import Reader
from streamvit.lazy.storage import Checksum, checksums_of
from streamvit.tensor import Tensor, overflow_error

Pair = tuple[Tensor, Tensor]  # Of one name and shape.


@dataclass(frozen=True)
class Findings:
    deviations: Sequence[Deviation]  # One for each pair.
    damage: Sequence[str]


@dataclass(frozen=True, slots=True)
class _Slab:
    pair: int
    box: boxes.Box
    turn: Turn | None


def compare(
    pairs: Sequence[Pair], tolerance: Tolerance, budget: Budget, on_progress: OnProgress
) -> Findings:
    deviations = [Deviation()] * len(pairs)
    damage: dict[int | Checksum, str] = {}
    total, done = sum(first.nbytes for first, _ in pairs), 0

    def work(slab: _Slab, memory: Buffer) -> Deviation:
        first, second = pairs[slab.pair]
        with slab.turn or nullcontext():
            if slab.pair in damage:
                return Deviation()
            try:
                left, rest = read_box(first, slab.box, one, memory)
                right, _ = read_box(second, slab.box, other, rest)
            except DamagedError as error:
                damage[slab.pair] = str(error)
                if slab.turn:
                    one.drop_stream()
                    other.drop_stream()
                return Deviation()
        return measure(left.reshape(-1), first.dtype, right.reshape(-1), second.dtype, tolerance)

    def verify(job: tuple[Checksum, Reader], memory: Buffer) -> None:
        checksum, reader = job
        checksum.verify(workers.stopping.is_set, reader.fetcher)

    workers = Workers(budget)
    sides = [{pair[side].name: pair[side].array for pair in pairs} for side in (0, 1)]
    one, other = readers = [Reader(side, stopping=workers.stopping) for side in sides]
    try:
        with one, other, workers:
            slabs = _slabs(pairs, budget.slab, readers, workers)
            for slab, outcome in workers.in_order(work, slabs):
                deviations[slab.pair] += outcome.result()
                first, _ = pairs[slab.pair]
                done += prod(boxes.shape_of(slab.box)) * first.dtype.size
                on_progress(Progress(done, total, first.name))
            checksums = {
                checksum: reader
                for side, reader in zip(sides, readers, strict=True)
                for array in side.values()
                for checksum in checksums_of(array.sources())
            }
            for (checksum, _), verification in workers.in_order(verify, checksums.items()):
                try:
                    verification.result()
                except DamagedError as error:
                    damage[checksum] = str(error)
    except TensorOverflowError as overflow:
        raise overflow_error(overflow.tensor) from None
    return Findings(deviations, sorted(set(damage.values())))


def _slabs(
    pairs: Sequence[Pair], size: int, readers: Sequence[Reader], workers: Workers
) -> Iterator[_Slab]:
    for number, (first, second) in enumerate(pairs):
        takes_turns = any(reader.takes_turns(first.name) for reader in readers)
        capacity = size // (first.dtype.size + second.dtype.size)
        fast_axis = min(first.array.fast_axis, second.array.fast_axis)
        for box in boxes.tiles(first.shape, capacity, fast_axis):
            yield _Slab(number, box, workers.next_turn() if takes_turns else None)

"""Compare pairs of tensors, slab by slab."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod

from streamvit.engine.budget import Budget
from streamvit.engine.progress import OnProgress, Progress
from streamvit.engine.slabs import TensorOverflowError, read_box
from streamvit.engine.workers import Turn, Workers
from streamvit.errors import DamagedError
from streamvit.lazy import boxes
from streamvit.lazy.decoder import Decoder
from streamvit.lazy.deviation import Deviation, Tolerance, measure
from streamvit.lazy.encoded import encodings_of
from streamvit.lazy.storage import Checksum, checksums_of
from streamvit.lazy.workspace import Buffer, Workspace
from streamvit.tensor import Tensor, overflow_error

Pair = tuple[Tensor, Tensor]  # Of one shape.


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
                left, rest = read_box(first, slab.box, bool(slab.turn), Workspace(memory, one))
                workspace = Workspace(rest.memory, other)
                right, _ = read_box(second, slab.box, bool(slab.turn), workspace)
            except DamagedError as error:
                damage[slab.pair] = str(error)
                if slab.turn:  # A stream that has failed gives no more.
                    one.close()
                    other.close()
                return Deviation()
        return measure(left.reshape(-1), first.dtype, right.reshape(-1), second.dtype, tolerance)

    try:
        with Decoder() as one, Decoder() as other, Workers(budget) as workers:
            for slab, outcome in workers.in_order(work, _slabs(pairs, budget.slab, workers)):
                deviations[slab.pair] += outcome.result()
                first, _ = pairs[slab.pair]
                done += prod(boxes.shape_of(slab.box)) * first.dtype.size
                on_progress(Progress(done, total, first.name))
            sources = (each for pair in pairs for side in pair for each in side.array.sources())
            verifications = workers.in_order(
                lambda checksum, _: checksum.verify(workers.stopping.is_set), checksums_of(sources)
            )
            for checksum, verification in verifications:
                try:
                    verification.result()
                except DamagedError as error:
                    damage[checksum] = str(error)
    except TensorOverflowError as overflow:
        raise overflow_error(overflow.tensor) from None
    return Findings(deviations, sorted(set(damage.values())))


def _slabs(pairs: Sequence[Pair], size: int, workers: Workers) -> Iterator[_Slab]:
    for number, (first, second) in enumerate(pairs):
        is_encoded = any(encodings_of([*first.array.sources(), *second.array.sources()]))
        capacity = size // (first.dtype.size + second.dtype.size)
        fast_axis = min(first.array.fast_axis, second.array.fast_axis)
        for box in boxes.tiles(first.shape, capacity, fast_axis):
            yield _Slab(number, box, workers.next_turn() if is_encoded else None)

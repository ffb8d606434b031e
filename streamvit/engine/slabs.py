"""Fill the planned files. A slab is a box of one tensor: read whole, and written run by run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from threading import Event

from zlib_ng import zlib_ng

from streamvit.engine.budget import Budget
from streamvit.engine.plan import Placement, PlannedFile
from streamvit.engine.workers import Turn, Workers
from streamvit.engine.writer import Writer
from streamvit.lazy import boxes
from streamvit.lazy.casts import CastOverflowError
from streamvit.lazy.decoder import Decoder
from streamvit.lazy.storage import Checksum, checksums_of
from streamvit.lazy.workspace import Buffer, Workspace, bytes_of
from streamvit.tensor import Tensor, overflow_error


@dataclass(frozen=True, slots=True)
class Progress:
    done: int
    total: int
    tensor: str


OnProgress = Callable[[Progress], None]


@dataclass(frozen=True, slots=True)
class Slab:
    placement: Placement
    box: boxes.Box
    turn: Turn | None  # Slabs that share the decoder read one after another.

    @property
    def size(self) -> int:
        return prod(boxes.shape_of(self.box)) * self.placement.tensor.dtype.size

    @property
    def offset(self) -> int:
        """Where it starts in the file. No later slab writes before that."""
        tensor = self.placement.tensor
        start = next(boxes.runs(tensor.shape, self.box)).start * tensor.dtype.size
        return next(self.placement.extents.locate(start, 1))[0]


class _TensorOverflowError(Exception):
    """Its message needs a pass over the whole tensor, once the threads have stopped."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def fill_files(
    plan: Sequence[PlannedFile],
    folder: Path,
    budget: Budget,
    on_progress: OnProgress,
) -> None:
    """Write and sync every file. Meanwhile one thread checks the source's own checksums."""
    placements = [placement for file in plan for placement in file.placements]
    checksums = checksums_of(
        each for placed in placements for each in placed.tensor.array.sources()
    )
    total = sum(placement.tensor.nbytes for placement in placements)
    done = 0
    with Decoder(folder) as decoder, Workers(budget) as workers:
        verification = workers.submit(partial(_verify, workers.stopping, checksums))

        def advance(slab: Slab) -> None:
            nonlocal done
            if verification.done():
                verification.result()
            done += slab.size
            on_progress(Progress(done, total, slab.placement.tensor.name))

        for file in plan:
            (folder / file.name).parent.mkdir(exist_ok=True)
            with Writer(folder / file.name) as writer:
                work = partial(_fill_slab, writer, decoder, bool(file.late))
                outcomes = workers.in_order(work, _slabs(file, budget.slab, workers))
                try:
                    _fill_file(file, writer, outcomes, advance)
                except _TensorOverflowError as overflow:
                    workers.stop()
                    decoder.close()
                    raise overflow_error(overflow.tensor, folder) from None
                except BaseException:
                    workers.stop()  # Before the descriptor closes under them.
                    raise
        verification.result()


def _fill_file(
    file: PlannedFile,
    writer: Writer,
    outcomes: Iterator[tuple[Slab, Future[int]]],
    advance: Callable[[Slab], None],
) -> None:
    writer.reserve(file.size)
    for offset, literal in file.literals:
        writer.write(offset, literal)

    crcs: dict[str, int] = defaultdict(int)
    for slab, outcome in outcomes:
        writer.complete_to(slab.offset)
        crcs[slab.placement.tensor.name] ^= outcome.result()
        advance(slab)

    for offset, late in file.late:
        writer.write(offset, late.render(crcs))
    writer.sync()


def _slabs(file: PlannedFile, size: int, workers: Workers) -> Iterator[Slab]:
    for placement in file.placements:
        array = placement.tensor.array
        is_encoded = any(placement.encodings())
        for box in boxes.tiles(array.shape, size // array.dtype.size, array.fast_axis):
            yield Slab(placement, box, workers.next_turn() if is_encoded else None)


def _fill_slab(
    writer: Writer, decoder: Decoder, wants_crc: bool, slab: Slab, memory: Buffer
) -> int:
    """Returns the slab's share of its tensor's CRC-32, which is the XOR of all the shares."""
    tensor = slab.placement.tensor
    with slab.turn or nullcontext():
        out, workspace = Workspace(memory, decoder).carve(
            boxes.shape_of(slab.box), tensor.dtype.carrier
        )
        if slab.turn and all(indices.start == 0 for indices in slab.box):
            decoder.forget()
        try:
            tensor.array.crop(slab.box).read(out, workspace)
        except CastOverflowError:
            raise _TensorOverflowError(tensor) from None

    share = 0
    rest = bytes_of(out)
    for run in boxes.runs(tensor.shape, slab.box):
        start, length = run.start * out.itemsize, len(run) * out.itemsize
        data, rest = rest[:length], rest[length:]
        for offset, part in slab.placement.extents.locate(start, length):
            writer.write(offset, data[part])
        if wants_crc:
            following = slab.placement.extents.size - start - length
            share ^= zlib_ng.crc32_combine(zlib_ng.crc32(data), 0, following)
    return share


def _verify(stopping: Event, checksums: Sequence[Checksum]) -> None:
    for checksum in checksums:
        checksum.verify(give_up=stopping.is_set)

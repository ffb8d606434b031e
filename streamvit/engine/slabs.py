"""Fill the planned files. A slab is a box of one tensor: read whole, and written run by run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from threading import Event

import numpy as np
from zlib_ng import zlib_ng

from streamvit.engine.budget import Budget
from streamvit.engine.plan import Placement, PlannedFile
from streamvit.engine.workers import Workers
from streamvit.engine.writer import Writer
from streamvit.lazy import boxes
from streamvit.lazy.buffers import Buffer, carve
from streamvit.lazy.casts import CastOverflowError
from streamvit.lazy.storage import Checksum
from streamvit.sizes import KIB
from streamvit.tensor import overflow_error

_CHECKED_AT_ONCE = 256 * KIB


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

    @property
    def size(self) -> int:
        return prod(boxes.shape_of(self.box)) * self.placement.tensor.dtype.size

    @property
    def offset(self) -> int:
        """Where it starts in the file. No later slab writes before that."""
        tensor = self.placement.tensor
        start = next(boxes.runs(tensor.shape, self.box)).start * tensor.dtype.size
        return next(self.placement.extents.locate(start, 1))[0]


def fill_files(
    plan: Sequence[PlannedFile],
    folder: Path,
    checksums: Sequence[Checksum],
    budget: Budget,
    on_progress: OnProgress,
) -> None:
    """Write and sync every file. Meanwhile one thread checks the source's own checksums."""
    total = sum(placement.tensor.nbytes for file in plan for placement in file.placements)
    done = 0
    with Workers(budget) as workers:
        verification = workers.submit(partial(_verify, workers.stopping), checksums)

        def advance(slab: Slab) -> None:
            nonlocal done
            if verification.done():
                verification.result()
            done += slab.size
            on_progress(Progress(done, total, slab.placement.tensor.name))

        for file in plan:
            with Writer(folder / file.name) as writer:
                try:
                    _fill_file(file, writer, workers, budget.slab, advance)
                except BaseException:
                    workers.stop()  # Before the descriptor closes under them.
                    raise
        verification.result()


def _fill_file(
    file: PlannedFile,
    writer: Writer,
    workers: Workers,
    slab_size: int,
    advance: Callable[[Slab], None],
) -> None:
    writer.reserve(file.size)
    for offset, literal in file.literals:
        writer.write(offset, literal)

    crcs: dict[str, int] = defaultdict(int)
    work = partial(_fill_slab, writer, bool(file.late))
    for slab, outcome in workers.in_order(work, _slabs(file, slab_size)):
        writer.complete_to(slab.offset)
        try:
            crcs[slab.placement.tensor.name] ^= outcome.result()
        except CastOverflowError:
            workers.stop()
            raise overflow_error(slab.placement.tensor) from None
        advance(slab)

    for offset, late in file.late:
        writer.write(offset, late.render(crcs))
    writer.sync()


def _slabs(file: PlannedFile, size: int) -> Iterator[Slab]:
    for placement in file.placements:
        array = placement.tensor.array
        for box in boxes.tiles(array.shape, size // array.dtype.size, array.fast_axis):
            yield Slab(placement, box)


def _fill_slab(writer: Writer, wants_crc: bool, slab: Slab, buffer: Buffer) -> int:
    """Returns the slab's share of its tensor's CRC-32, which is the XOR of all the shares."""
    tensor = slab.placement.tensor
    out, scratch = carve(buffer, boxes.shape_of(slab.box), tensor.dtype.carrier)
    tensor.array.crop(slab.box).read(out, scratch)

    share = 0
    rest = out.reshape(-1).view(np.uint8).data
    for run in boxes.runs(tensor.shape, slab.box):
        start, length = run.start * out.itemsize, len(run) * out.itemsize
        data, rest = rest[:length], rest[length:]
        for offset, part in slab.placement.extents.locate(start, length):
            writer.write(offset, data[part])
        if wants_crc:
            following = slab.placement.extents.size - start - length
            share ^= zlib_ng.crc32_combine(zlib_ng.crc32(data), 0, following)
    return share


def _verify(stopping: Event, checksums: Sequence[Checksum], buffer: Buffer) -> None:
    piece, scratch = buffer[:_CHECKED_AT_ONCE], buffer[_CHECKED_AT_ONCE:]
    for checksum in checksums:
        crc, size = 0, checksum.data.extents.size
        with checksum.data.reader(scratch) as read:
            for start in range(0, size, len(piece)):
                if stopping.is_set():
                    return
                read(start, piece[: size - start])
                crc = zlib_ng.crc32(piece[: size - start].data, crc)
        if crc != checksum.expected:
            raise checksum.data.file.damaged(f"the checksum of {checksum.covers} does not match")

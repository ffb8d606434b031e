"""The sink that fills the planned files from where the journal says, and marks the way in it."""

import errno
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from zlib_ng import zlib_ng

from streamvit.engine import plan
from streamvit.engine.budget import Budget
from streamvit.engine.journal import Journal, Mark
from streamvit.engine.sinks import Sink, Slab
from streamvit.io.workspace import Buffer
from streamvit.sizes import KIB
from streamvit.tensor import boxes
from streamvit.tensor.device import Device
from streamvit.tensor.stored import read_together, stored_bytes

_SMALLEST_WINDOW = 32 * KIB  # Less is quicker to read than to map.
_MANY_TENSORS, _DIGEST_COST = 10_000, 8 * KIB  # For each tensor beyond those.
_SMALLEST_ANNOUNCED = 256 * KIB


class FileSink(Sink[int]):
    """Writes the planned files. A tensor's CRC-32 is the XOR of its slabs' results."""

    def __init__(self, journal: Journal, budget: Budget, device: Device | None) -> None:
        self._journal = journal
        self._budget = budget
        self.device = device
        self._start = start = journal.begin()
        files = journal.plan
        self.sides = [list(plan.tensors_of(files))]
        self.slab_size = budget.slab
        self.scratch_folder = journal.folder
        self.checksums_passed = start.checksums
        self.resumed = sum(tensor.nbytes for tensor in plan.tensors_of(files[: start.file]))
        for file in files[start.file :][:1]:
            self.resumed += sum(unit.size for unit in islice(file.units(), start.units))
        # The first mark needs the plan's digest, which takes as long as to copy this much.
        self._unmarked_bytes = -_DIGEST_COST * max(len(self.sides[0]) - _MANY_TENSORS, 0)
        self._unannounced = 0
        self._is_mapping = True

    def sections(self) -> Generator[Iterable[plan.Unit], None, None]:
        for number, file in islice(enumerate(self._journal.plan), self._start.file, None):
            start = self._start if number == self._start.file else Mark(number)
            with self._journal.writer(start, self._budget, self.stopping) as writer:
                self._number, self._writer, self._wants_crcs = number, writer, bool(file.late)
                self._crcs = defaultdict(int, start.crcs)
                self._unmarked_crcs: dict[str, int] = {}
                self._unit: plan.Unit | None = None
                yield islice(file.units(), start.units, None)
                for offset, late in file.late:
                    writer.write(offset, late.render(self._crcs))

    def take(self, slab: Slab, memory: Buffer) -> int:
        # For a CRC, our own code would have to touch the window.
        if self._is_mapping and not self._wants_crcs and self._write_windows(slab):
            return 0
        [bits] = slab.read(memory, self.device)
        return self._write_bits(slab, bits)

    def take_together(self, slabs: Sequence[Slab], memory: Buffer) -> list[int] | None:
        offsets = [slab.unit.place for slab in slabs if isinstance(slab.unit.place, int)]
        arrays = (slab.tensor.array for slab in slabs)
        if len(offsets) < len(slabs) or (data := read_together(arrays, memory)) is None:
            return None
        if not self._wants_crcs and offsets[-1] + slabs[-1].size - offsets[0] == len(data):
            self._writer.write(offsets[0], data.data)
            return [0] * len(slabs)
        crcs, rest = [], data.data
        for slab, offset in zip(slabs, offsets, strict=True):
            own, rest = rest[: slab.size], rest[slab.size :]
            self._writer.write(offset, own)
            crcs.append(zlib_ng.crc32(own))
        return crcs

    def record(self, slab: Slab, result: int) -> None:
        name = slab.tensor.name
        if slab.unit is not self._unit and self._unmarked_bytes >= plan.UNIT:
            self._writer.sync()
            mark = Mark(self._number, slab.unit.number, self.checksums_passed, self._unmarked_crcs)
            self._journal.record(mark)
            self._unmarked_bytes, self._unmarked_crcs = 0, {}
        self._unit = slab.unit
        self._unmarked_bytes += slab.size
        if self._wants_crcs:
            self._crcs[name] = self._unmarked_crcs[name] = self._crcs[name] ^ result
        self._unannounced += slab.size
        if self._unannounced >= _SMALLEST_ANNOUNCED:
            starts, _ = next(_byte_runs(slab))
            self._writer.complete_to(next(slab.unit.extents.spans(starts[0], 1)).start)
            self._unannounced = 0

    def _write_windows(self, slab: Slab) -> bool:
        """Write unchanged bytes straight from the mapped source. False if that cannot be done."""
        if slab.size < _SMALLEST_WINDOW:
            return False
        starts, width = next(_byte_runs(slab))
        stretches = stored_bytes(slab.tensor.array.crop(slab.box)) if width == slab.size else None
        if not stretches or any(file.is_remote for file, _ in stretches):
            return False
        position, step = starts[0], self.slab_size // 2
        for file, span in stretches:
            for stretch in (span[start : start + step] for start in range(0, len(span), step)):
                if not self._write_window(slab, position, file.window(stretch)):
                    return False
                position += len(stretch)
        return True

    def _write_window(self, slab: Slab, start: int, window: memoryview | None) -> bool:
        if window is None:
            # The buffers now fill, and windows beside them would add to the peak.
            self._is_mapping = False
            return False
        try:
            self._write_run(slab, start, window)
        except OSError as error:
            # The source has shrunk under the window, or its disk fails. A read will say which.
            if error.errno == errno.EFAULT:
                return False
            raise
        return True

    def _write_bits(self, slab: Slab, bits: Buffer) -> int:
        extents = slab.unit.extents
        share, rest = 0, bits.reshape(-1).view(np.uint8)
        for starts, width in _byte_runs(slab):
            count = len(starts)
            rows, rest = rest[: count * width].reshape(count, width), rest[count * width :]
            if offsets := extents.locate_rows(starts, width):
                self._writer.write_rows(offsets, rows)
            else:
                for start, row in zip(starts, rows, strict=True):
                    self._write_run(slab, start, row.data)
            if self._wants_crcs:
                share ^= _crc_of_rows(rows, starts.step, extents.size - starts[-1] - width)
        return share

    def _write_run(self, slab: Slab, start: int, data: memoryview) -> None:
        """Write at `start` of the tensor's bytes, which a format may have cut into pieces."""
        for offset, stretch in slab.unit.extents.locate(start, len(data)):
            self._writer.write(offset, data[stretch])


def _byte_runs(slab: Slab) -> Iterator[tuple[range, int]]:
    """Yield where a slab lies in its tensor's bytes: evenly spaced starts, and their length."""
    size = slab.tensor.dtype.size
    for starts, length in boxes.runs(slab.tensor.shape, slab.box):
        yield range(starts.start * size, starts.stop * size, starts.step * size), length * size


def _crc_of_rows(rows: Buffer, step: int, following: int) -> int:
    """Compute the rows' share of the CRC of a tensor that has so many bytes after the last."""
    crc = 0
    for each in list(map(zlib_ng.crc32, rows)):
        crc = zlib_ng.crc32_combine(crc, each, step)
    return zlib_ng.crc32_combine(crc, 0, following)

"""Fill the planned files from where the journal says, and mark the way in it."""

from collections import defaultdict
from contextlib import nullcontext
from itertools import islice

from streamvit.deferred import Buffer
from streamvit.engine import plan
from streamvit.engine.budget import Budget
from streamvit.engine.checksums import checks_for
from streamvit.engine.journal import Journal, Mark
from streamvit.engine.progress import OnProgress, Progress
from streamvit.engine.slabs import Slab, TensorOverflowError, read_box, slabs_of, write_slab
from streamvit.engine.workers import Workers
from streamvit.engine.writer import Writer
from streamvit.lazy.device import Device
from streamvit.lazy.reader import Reader
from streamvit.lazy.workspace import allocate
from streamvit.tensor import overflow_error


def fill_files(
    journal: Journal, budget: Budget, device: Device | None, on_progress: OnProgress
) -> int:
    """Write and sync every file. Returns the bytes that an earlier run had written."""
    start, folder = journal.begin(), journal.stage.new
    arrays = {tensor.name: tensor.array for tensor in plan.tensors_of(journal.plan)}
    workers = Workers(budget, device.allocate if device else allocate)
    try:
        with Reader(arrays, folder, workers.stopping) as reader, workers:
            return _Filling(journal, start, workers, reader, device, on_progress).run(budget)
    except TensorOverflowError as overflow:
        raise overflow_error(overflow.tensor, folder) from None


class _Filling:
    def __init__(
        self,
        journal: Journal,
        start: Mark,
        workers: Workers,
        reader: Reader,
        device: Device | None,
        on_progress: OnProgress,
    ) -> None:
        self._journal = journal
        self._start = start
        self._workers = workers
        self._reader = reader
        self._device = device
        self._on_progress = on_progress
        files = journal.plan
        self._total = sum(tensor.nbytes for tensor in plan.tensors_of(files))
        self._resumed = sum(tensor.nbytes for tensor in plan.tensors_of(files[: start.file]))
        self._resumed += sum(unit.size for unit in islice(files[start.file].units(), start.units))
        self._done = self._marked = self._resumed
        self._checks = checks_for(files, start.checksums, workers, reader.fetcher)

    def run(self, budget: Budget) -> int:
        for number in range(self._start.file, len(self._journal.plan)):
            start = self._start if number == self._start.file else Mark(number)
            path = self._journal.stage.new / self._journal.plan[number].name
            path.parent.mkdir(exist_ok=True)
            with Writer(path, budget.unwritten, resuming=start.units > 0) as writer:
                try:
                    self._fill_file(start, writer, budget.slab)
                except BaseException:
                    self._workers.stop()  # Before the descriptor closes under them.
                    raise
        self._checks.finish()
        return self._resumed

    def _fill_file(self, start: Mark, writer: Writer, slab_size: int) -> None:
        file = self._journal.plan[start.file]
        writer.reserve(file.size)
        for offset, literal in file.literals:
            writer.write(offset, literal)

        def work(slab: Slab, memory: Buffer) -> int:
            with slab.turn or nullcontext():
                out, _ = read_box(
                    slab.placement.tensor, slab.box, self._reader, memory, self._device
                )
            return write_slab(slab, out, writer, bool(file.late))

        crcs = defaultdict(int, start.crcs)
        unmarked: dict[str, int] = {}
        unit = None
        slabs = slabs_of(file, start.units, slab_size, self._reader, self._workers)
        for slab, outcome in self._workers.in_order(work, slabs):
            name = slab.placement.tensor.name
            self._checks.reach(name)
            if slab.unit != unit and self._done - self._marked >= plan.UNIT:
                writer.sync()
                self._journal.record(Mark(start.file, slab.unit, self._checks.passed, unmarked))
                self._marked, unmarked = self._done, {}
            unit = slab.unit
            writer.complete_to(slab.offset)
            share = outcome.result()
            if file.late:
                crcs[name] = unmarked[name] = crcs[name] ^ share
            self._advance(slab)

        for offset, late in file.late:
            writer.write(offset, late.render(crcs))
        writer.sync()

    def _advance(self, slab: Slab) -> None:
        self._done += slab.size
        name = slab.placement.tensor.name
        self._on_progress(Progress(self._done, self._total, name, self._resumed))

"""Fill the planned files from where the journal says, and mark the way in it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from streamvit.engine import plan
from streamvit.engine.budget import Budget
from streamvit.engine.journal import Journal, Mark
from streamvit.engine.progress import OnProgress, Progress
from streamvit.engine.slabs import Slab, TensorOverflowError, fill_slab, slabs_of
from streamvit.engine.workers import Workers
from streamvit.engine.writer import Writer
from streamvit.lazy.decoder import Decoder
from streamvit.lazy.storage import Checksum, checksums_of
from streamvit.lazy.workspace import Buffer, Workspace
from streamvit.tensor import overflow_error


def fill_files(journal: Journal, budget: Budget, on_progress: OnProgress) -> int:
    """Write and sync every file. Returns the bytes that an earlier run had written."""
    start, folder = journal.begin(), journal.stage.new
    try:
        with Decoder(folder) as decoder, Workers(budget) as workers:
            return _Filling(journal, start, workers, decoder, on_progress).run(budget.slab)
    except TensorOverflowError as overflow:
        raise overflow_error(overflow.tensor, folder) from None


class _Verification:
    """One thread checks the source's own checksums while the others write."""

    def __init__(self, checksums: Sequence[Checksum], passed: int, workers: Workers) -> None:
        self.passed = passed
        self._workers = workers
        self.outcome = workers.submit(lambda: self._verify(checksums[passed:]))

    def _verify(self, checksums: Sequence[Checksum]) -> None:
        stopping = self._workers.stopping
        for checksum in checksums:
            checksum.verify(give_up=stopping.is_set)
            if stopping.is_set():
                return
            self.passed += 1


class _Filling:
    def __init__(
        self,
        journal: Journal,
        start: Mark,
        workers: Workers,
        decoder: Decoder,
        on_progress: OnProgress,
    ) -> None:
        self._journal = journal
        self._start = start
        self._workers = workers
        self._decoder = decoder
        self._on_progress = on_progress
        files = journal.plan
        self._total = sum(tensor.nbytes for tensor in plan.tensors_of(files))
        self._resumed = sum(tensor.nbytes for tensor in plan.tensors_of(files[: start.file]))
        self._resumed += sum(unit.size for unit in islice(files[start.file].units(), start.units))
        self._done = self._marked = self._resumed
        checksums = checksums_of(plan.sources_of(files))
        self._verification = _Verification(checksums, start.checksums, workers)

    def run(self, slab_size: int) -> int:
        for number in range(self._start.file, len(self._journal.plan)):
            start = self._start if number == self._start.file else Mark(number)
            path = self._journal.stage.new / self._journal.plan[number].name
            path.parent.mkdir(exist_ok=True)
            with Writer(path, resuming=start.units > 0) as writer:
                try:
                    self._fill_file(start, writer, slab_size)
                except BaseException:
                    self._workers.stop()  # Before the descriptor closes under them.
                    raise
        self._verification.outcome.result()
        return self._resumed

    def _fill_file(self, start: Mark, writer: Writer, slab_size: int) -> None:
        file = self._journal.plan[start.file]
        writer.reserve(file.size)
        for offset, literal in file.literals:
            writer.write(offset, literal)

        def work(slab: Slab, memory: Buffer) -> int:
            return fill_slab(slab, Workspace(memory, self._decoder), writer, bool(file.late))

        crcs = defaultdict(int, start.crcs)
        unmarked: dict[str, int] = {}
        unit = None
        slabs = slabs_of(file, start.units, slab_size, self._workers)
        for slab, outcome in self._workers.in_order(work, slabs):
            if slab.unit != unit and self._done - self._marked >= plan.UNIT:
                writer.sync()
                passed = self._verification.passed
                self._journal.record(Mark(start.file, slab.unit, passed, unmarked))
                self._marked, unmarked = self._done, {}
            unit, name = slab.unit, slab.placement.tensor.name
            writer.complete_to(slab.offset)
            share = outcome.result()
            if file.late:
                crcs[name] = unmarked[name] = crcs[name] ^ share
            self._advance(slab)

        for offset, late in file.late:
            writer.write(offset, late.render(crcs))
        writer.sync()

    def _advance(self, slab: Slab) -> None:
        if self._verification.outcome.done():
            self._verification.outcome.result()
        self._done += slab.size
        name = slab.placement.tensor.name
        self._on_progress(Progress(self._done, self._total, name, self._resumed))

"""What a batch shows: a bar for all of it and one for each running job, and then a table."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from streamvit.batch.running import BatchReport, Outcome
from streamvit.batch.tasks import Task
from streamvit.cli.progress import figures, screen
from streamvit.cli.screens import Bar, Screen
from streamvit.cli.tables import Row, print_rows, print_table
from streamvit.engine.progress import Progress
from streamvit.sizes import show_size


class BatchDisplay:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self.begin("", {})

    def begin(self, stage: str, sizes: Mapping[int, int]) -> None:
        self._stage = stage
        self._sizes = sizes
        self._total = sum(sizes.values())
        self._started = time.monotonic()
        self._running: dict[int, tuple[str, Progress]] = {}
        self._ended = self._done = self._spared = 0

    def advance(self, task: Task, progress: Progress) -> None:
        is_new = task.number not in self._running
        self._running[task.number] = task.output, progress
        self._screen.show(self._bars, is_new=is_new)

    def end(self, task: Task, outcome: Outcome | None) -> None:
        size = self._sizes[task.number]
        _, last = self._running.pop(task.number, ("", Progress(0, 0, "")))
        self._ended += 1
        self._done += size
        # Bytes that took no time must not count towards the speed.
        self._spared += last.resumed + (size - last.done if outcome and outcome.error else 0)
        if outcome and outcome.error:
            self._screen.announce(f"error: {outcome.output or outcome.source}: {outcome.error}")
        elif outcome and outcome.status == "converted":
            self._screen.log(f"[{self._ended}/{len(self._sizes)}] Wrote {outcome.output}")
        self._screen.show(self._bars)

    def _bars(self) -> Iterator[Bar]:
        jobs = f"{self._stage}: {self._ended:,} of {len(self._sizes):,} jobs"
        if not self._total:
            yield Bar(self._ended, len(self._sizes), jobs)
            return
        running = [progress for _, progress in self._running.values()]
        done = self._done + sum(progress.done for progress in running)
        spared = self._spared + sum(progress.resumed for progress in running)
        whole = Progress(done, self._total, "", spared)
        yield Bar(done, self._total, figures(whole, time.monotonic() - self._started), jobs)
        for output, progress in self._running.values():
            sizes = f"{show_size(progress.done)} of {show_size(progress.total)}"
            yield Bar(progress.done, progress.total, sizes, label=output)


@contextmanager
def showing_batch(quiet: bool) -> Iterator[BatchDisplay]:
    with screen(quiet) as shown:
        yield BatchDisplay(shown)


def print_batch(report: BatchReport) -> None:
    heading = ("Output", "status", "tensors", "dropped", "generated", "size", "time")
    print_table(heading, [_cells(outcome) for outcome in report.jobs])
    counts = {"converted": report.converted, "planned": report.planned, "skipped": report.skipped}
    tally = [f"{count:,} {status}" for status, count in counts.items() if count]
    print_rows(
        [
            *(
                ("Failed", f"{job.output or job.source}: {job.error}")
                for job in report.jobs
                if job.error
            ),
            (
                "Jobs",
                f"{', '.join([*tally, f'{report.failed:,} failed'])}, in {report.seconds:.1f} s",
            ),
        ]
    )


def _cells(outcome: Outcome) -> Row:
    if (report := outcome.report) is None:
        return outcome.output or outcome.source, outcome.status, *[""] * 5
    counts = report.tensors_written, len(report.dropped), len(report.generated)
    cost = show_size(report.bytes_written), f"{report.seconds:.1f} s"
    return outcome.output, outcome.status, *(f"{count:,}" for count in counts), *cost

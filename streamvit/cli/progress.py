"""What the bars say, of one job or of a batch."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from streamvit.batch.run import Outcome
from streamvit.batch.tasks import Task
from streamvit.cli.screens import Bar, Screen, screen
from streamvit.engine.loop import OnProgress, Progress
from streamvit.io.system import resident_memory
from streamvit.sizes import show_size


@contextmanager
def showing_progress(quiet: bool) -> Iterator[OnProgress]:
    started = time.monotonic()

    def on_progress(progress: Progress) -> None:
        def bars() -> Iterator[Bar]:
            line = _figures(progress, time.monotonic() - started)
            line += f", memory {show_size(resident_memory())}"
            yield Bar(progress.done, progress.total, line, progress.tensor)

        shown.show(bars, is_last=progress.done == progress.total)

    with screen(quiet) as shown:
        yield on_progress


def _figures(progress: Progress, seconds: float) -> str:
    speed = max(progress.done - progress.resumed, 0) / seconds
    left = timedelta(seconds=round((progress.total - progress.done) / speed)) if speed else "?"
    return (
        f"{show_size(progress.done)} of {show_size(progress.total)}, {show_size(speed)}/s, "
        f"{left} left"
    )


class BatchDisplay:
    """A bar for all of a batch, and one for each running job."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self.begin("", {})

    def begin(self, phase: str, sizes: Mapping[int, int]) -> None:
        self._phase = phase
        self._sizes = sizes
        self._total = sum(sizes.values())
        self._started = time.monotonic()
        self._running: dict[int, tuple[str, Progress]] = {}
        self._ended = self._done = self._spared = 0

    def warn(self, task: Task, warnings: Sequence[str]) -> None:
        for warning in warnings:
            self._screen.announce(f"warning: {task.output}: {warning}")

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
        jobs = f"{self._phase}: {self._ended:,} of {len(self._sizes):,} jobs"
        if not self._total:
            yield Bar(self._ended, len(self._sizes), jobs)
            return
        running = [progress for _, progress in self._running.values()]
        done = self._done + sum(progress.done for progress in running)
        spared = self._spared + sum(progress.resumed for progress in running)
        whole = Progress(done, self._total, "", spared)
        yield Bar(done, self._total, _figures(whole, time.monotonic() - self._started), jobs)
        for output, progress in self._running.values():
            sizes = f"{show_size(progress.done)} of {show_size(progress.total)}"
            yield Bar(progress.done, progress.total, sizes, label=output)

"""Progress on stderr, of one job or of a batch: bars on a terminal, and elsewhere plain lines."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from streamvit.batch.run import Outcome
from streamvit.batch.tasks import Task
from streamvit.cli.printing import log
from streamvit.engine.loop import OnProgress, Progress
from streamvit.io.system import resident_memory
from streamvit.sizes import show_size

_SECONDS_BETWEEN_LINES = 10.0


@dataclass(frozen=True)
class Bar:
    done: int
    total: int
    figures: str
    below: str = ""
    label: str = ""


Bars = Callable[[], Iterable[Bar]]  # Called only when they are to be shown.


class Screen:
    """Shows nothing but errors."""

    def show(self, bars: Bars, *, is_new: bool = False, is_last: bool = False) -> None:
        pass

    def log(self, line: str) -> None:
        """What a log needs, and bars make plain."""

    def announce(self, line: str) -> None:
        log(line)


class Log(Screen):
    def __init__(self) -> None:
        self._shown = time.monotonic()

    def show(self, bars: Bars, *, is_new: bool = False, is_last: bool = False) -> None:
        if is_last or time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            for bar in bars():
                texts = ", ".join(filter(None, [bar.figures, bar.below, bar.label]))
                log(f"{100 * bar.done // max(bar.total, 1):3}% {texts}")

    def log(self, line: str) -> None:
        log(line)


@contextmanager
def screen(quiet: bool) -> Iterator[Screen]:
    if quiet:
        yield Screen()
    elif sys.stderr.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown"):
        from streamvit.cli.terminal import terminal  # A log can do without rich's import.

        with terminal() as live:
            yield live
    else:
        yield Log()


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

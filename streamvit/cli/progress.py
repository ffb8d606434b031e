"""Progress on stderr: live bars on a terminal, and plain lines now and then elsewhere."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from streamvit.cli.screens import Bar, Log, Screen
from streamvit.engine.progress import OnProgress, Progress
from streamvit.engine.system import resident_memory
from streamvit.sizes import show_size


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
            line = figures(progress, time.monotonic() - started)
            line += f", memory {show_size(resident_memory())}"
            yield Bar(progress.done, progress.total, line, progress.tensor)

        shown.show(bars, is_last=progress.done == progress.total)

    with screen(quiet) as shown:
        yield on_progress


def figures(progress: Progress, seconds: float) -> str:
    speed = max(progress.done - progress.resumed, 0) / seconds
    left = timedelta(seconds=round((progress.total - progress.done) / speed)) if speed else "?"
    return (
        f"{show_size(progress.done)} of {show_size(progress.total)}, {show_size(speed)}/s, "
        f"{left} left"
    )

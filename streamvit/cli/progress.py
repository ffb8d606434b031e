"""Progress on stderr: a live bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from streamvit.cli.streams import log, printable
from streamvit.engine.progress import OnProgress, Progress, ignore
from streamvit.engine.system import resident_memory
from streamvit.sizes import show_size

_SECONDS_BETWEEN_FRAMES = 0.1
_SECONDS_BETWEEN_LINES = 10.0

# Given the progress, and a line of figures on it.
Show = Callable[[Progress, str], None]


@contextmanager
def showing_progress(quiet: bool) -> Iterator[OnProgress]:
    console = Console(stderr=True)
    if quiet:
        yield ignore
    elif sys.stderr.isatty() and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield _paced(
                lambda progress, figures: live.update(_frame(progress, figures), refresh=True),
                _SECONDS_BETWEEN_FRAMES,
            )
    else:
        yield _paced(_print_line, _SECONDS_BETWEEN_LINES)


def _paced(show: Show, interval: float) -> OnProgress:
    """Show at most once in each interval, and always at the end."""
    started = shown = time.monotonic()

    def on_progress(progress: Progress) -> None:
        nonlocal shown
        now = time.monotonic()
        if now - shown >= interval or progress.done == progress.total:
            shown = now
            show(progress, _figures(progress, now - started))

    return on_progress


def _figures(progress: Progress, seconds: float) -> str:
    speed = (progress.done - progress.resumed) / seconds
    left = timedelta(seconds=round((progress.total - progress.done) / speed))
    return (
        f"{show_size(progress.done)} of {show_size(progress.total)}, {show_size(speed)}/s, "
        f"{left} left, memory {show_size(resident_memory())}"
    )


def _print_line(progress: Progress, figures: str) -> None:
    percent = 100 * progress.done // progress.total
    log(f"{percent:3}% {figures}, {progress.tensor}")


def _frame(progress: Progress, figures: str) -> RenderableType:
    bar = Table.grid(padding=(0, 1), expand=True)
    bar.add_column(ratio=1)
    bar.add_column(no_wrap=True)
    bar.add_row(ProgressBar(progress.total, progress.done), Text(figures))
    name = Text(printable(progress.tensor), style="dim", no_wrap=True, overflow="ellipsis")
    return Group(bar, name)

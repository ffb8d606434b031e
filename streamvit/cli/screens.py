"""Where progress is shown: as live bars on a terminal, as plain lines in a log, or not at all.

rich is imported only for a terminal, since a log can do without its time and memory.
"""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from streamvit.cli.printing import log, printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_FRAMES = 0.1
_LABEL = 30
_FIGURES = 22


@dataclass(frozen=True)
class Bar:
    done: int
    total: int
    figures: str
    below: str = ""
    label: str = ""


Bars = Callable[[], Iterable[Bar]]  # Called only when they are to be shown.


class Screen:
    """Shows nothing but errors and warnings."""

    def show(self, bars: Bars, *, is_new: bool = False, is_last: bool = False) -> None:
        pass

    def log(self, line: str) -> None:
        """Print a line that a log needs, and that bars would make plain."""

    def announce(self, line: str) -> None:
        log(line)


class _Log(Screen):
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


class _Terminal(Screen):
    def __init__(self, live: "Live") -> None:
        self._live = live
        self._shown = 0.0

    def show(self, bars: Bars, *, is_new: bool = False, is_last: bool = False) -> None:
        from rich.console import Group

        if is_new or is_last or time.monotonic() - self._shown >= _SECONDS_BETWEEN_FRAMES:
            self._shown = time.monotonic()
            self._live.update(Group(*(row for bar in bars() for row in _rows(bar))), refresh=True)

    def announce(self, line: str) -> None:
        self._live.console.print(printable(line), markup=False, emoji=False, highlight=False)


@contextmanager
def screen(quiet: bool) -> Iterator[Screen]:
    if quiet:
        yield Screen()
    elif sys.stderr.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown"):
        from rich.console import Console
        from rich.live import Live

        with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
            yield _Terminal(live)
    else:
        yield _Log()


def _rows(bar: Bar) -> Iterator["RenderableType"]:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    row = Table.grid(padding=(0, 1), expand=True)
    cells: list[RenderableType] = [ProgressBar(bar.total, bar.done), Text(bar.figures)]
    if bar.label:
        label = printable(bar.label)
        # The end of a path tells most.
        cells.insert(0, Text(label if len(label) <= _LABEL else f"...{label[3 - _LABEL :]}"))
        row.add_column(width=_LABEL, no_wrap=True)
    row.add_column(ratio=1)
    row.add_column(min_width=_FIGURES, no_wrap=True)
    row.add_row(*cells)
    yield row
    if bar.below:
        yield Text(printable(bar.below), style="dim", no_wrap=True, overflow="ellipsis")

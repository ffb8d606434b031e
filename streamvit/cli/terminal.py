"""Live bars on a terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from streamvit.cli.printing import printable
from streamvit.cli.progress import Bar, Bars, Screen

_SECONDS_BETWEEN_FRAMES = 0.1
_LABEL = 30
_FIGURES = 22


class _Terminal(Screen):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._shown = 0.0

    def show(self, bars: Bars, *, is_new: bool = False, is_last: bool = False) -> None:
        if is_new or is_last or time.monotonic() - self._shown >= _SECONDS_BETWEEN_FRAMES:
            self._shown = time.monotonic()
            self._live.update(Group(*(row for bar in bars() for row in _rows(bar))), refresh=True)

    def announce(self, line: str) -> None:
        self._live.console.print(Text(printable(line)))


@contextmanager
def terminal() -> Iterator[Screen]:
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield _Terminal(live)


def _rows(bar: Bar) -> Iterator[RenderableType]:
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

"""Results on stdout: wrapped to fit a terminal, and elsewhere in whole, searchable lines."""

import sys
from collections.abc import Iterable, Sequence

from streamvit.cli.streams import printable

Row = Sequence[str]

_MOST_NAMES = 8
_LABEL_WIDTH = 9


def print_rows(rows: Iterable[Row]) -> None:
    """Each row is a label and a line."""
    _print([(label.ljust(_LABEL_WIDTH), line) for label, line in rows], has_heading=False)


def print_table(heading: Row, rows: Sequence[Row]) -> None:
    _print([heading, *rows], has_heading=True)
    print()


def _print(rows: Sequence[Row], *, has_heading: bool) -> None:
    cells = [list(map(printable, row)) for row in rows]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        return

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for number in range(len(rows[0])):
        is_label = number == 0 and not has_heading
        table.add_column(style="bold" if is_label else None, no_wrap=is_label, overflow="fold")
    for number, row in enumerate(cells):
        table.add_row(*map(Text, row), style="bold" if has_heading and number == 0 else None)
    Console().print(table)


def show_names(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    more = f" and {rest:,} more, which --json lists" if rest > 0 else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def show_shape(shape: Sequence[int]) -> str:
    return str(list(shape))

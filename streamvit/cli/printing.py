"""Print lines and tables, so that neither a file's names nor a broken pipe can do harm."""

import json
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import TextIO

from streamvit.errors import Kind, kind_of, message_of

Row = Sequence[str]

_MOST_NAMES = 8
_LABEL_WIDTH = 9

# A number that stands alone between separators, unlike that of "norm1".
_NUMBER = re.compile(r"(?<![^./_ ])(0|[1-9][0-9]{0,8})(?![^./_,])")
_GAP = "\0\0"


def printable(text: str) -> str:
    """Escape control characters, which could move the cursor or forge a line of a log."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def log(line: str) -> None:
    """Print to stderr. That nobody is listening is no reason to stop a conversion."""
    with suppress(OSError), flushing(sys.stderr):
        print(printable(line), file=sys.stderr)


class Warnings(logging.Handler):
    """Prints what the layers below must say at once, such as that they wait for a server."""

    def emit(self, record: logging.LogRecord) -> None:
        log(f"warning: {record.getMessage()}")


@contextmanager
def flushing(stream: TextIO) -> Iterator[None]:
    """Raise a failure to print here and once, instead of at the interpreter's exit."""
    try:
        try:
            yield
        finally:
            stream.flush()
    except OSError:
        with open(os.devnull, "w") as void:
            os.dup2(void.fileno(), stream.fileno())
        raise


@contextmanager
def exit_statuses(as_json: bool = False) -> Iterator[None]:
    """Print any failure, and exit with 2. Even a bug does, since 1 means a difference."""
    try:
        yield
    except Exception as error:
        log(f"error: {message_of(error)}")
        if as_json:
            print_error(kind_of(error), message_of(error))
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        log(message_of(interrupt))
        sys.exit(130)


def print_error(kind: Kind, message: str) -> None:
    with suppress(OSError), flushing(sys.stdout):
        print(json.dumps({"error": {"kind": kind, "message": message}}, indent=2))


def print_table(rows: Iterable[Row], heading: Row = ()) -> None:
    """Print a table, wrapped to fit a terminal, and elsewhere in whole, searchable lines.

    Without a heading, the first cell of each row is its label.
    """
    cells = [list(map(printable, row)) for row in ([heading, *rows] if heading else rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if not heading:
        widths[0] = max(widths[0], _LABEL_WIDTH)
    if sys.stdout.isatty():
        _print_wrapped(cells, label_width=None if heading else widths[0])
    else:
        for row in cells:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    if heading:
        print()


def _print_wrapped(cells: Sequence[Row], label_width: int | None) -> None:
    from rich.console import Console  # A log can do without rich's time and memory.
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    if label_width:
        table.add_column(style="bold", no_wrap=True, min_width=label_width)
    while len(table.columns) < len(cells[0]):
        table.add_column(overflow="fold")
    for number, row in enumerate(cells):
        table.add_row(*map(Text, row), style=None if number or label_width else "bold")
    Console().print(table)


def show_names(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    more = f" and {rest:,} more, which --json lists" if rest > 0 else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def show_shape(shape: Sequence[int]) -> str:
    return str(list(shape))


def fold(rows: Iterable[Sequence[str]]) -> list[tuple[tuple[str, ...], int]]:
    """Fold the rows that differ only in a block's number into one, as blocks.{0..11}.norm.

    Each comes with how many it stands for. The first cell is a tensor's name.
    """
    groups: dict[tuple[str, ...], dict[int, Sequence[str]]] = defaultdict(dict)
    for row in rows:
        number = _NUMBER.search(row[0])
        if number is None or any("\0" in cell for cell in row):
            groups[(*row, "")][0] = row
        else:
            groups[tuple(_blank(cell, number[0]) for cell in row)][int(number[0])] = row
    return [(_folded(pattern, members), len(members)) for pattern, members in groups.items()]


def _folded(pattern: tuple[str, ...], members: Mapping[int, Sequence[str]]) -> tuple[str, ...]:
    if len(members) == 1:
        return tuple(*members.values())
    return tuple(cell.replace(_GAP, _show_numbers(sorted(members))) for cell in pattern)


def _blank(cell: str, number: str) -> str:
    """Blank out the first number of each name in the cell, if it is the block's."""
    if cell.endswith("]"):  # A shape.
        return cell
    return ", ".join(
        _NUMBER.sub(lambda found: _GAP if found[0] == number else found[0], name, count=1)
        for name in cell.split(", ")
    )


def _show_numbers(numbers: Sequence[int]) -> str:
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    )
    return "{" + ",".join(f"{run[0]}..{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "}"

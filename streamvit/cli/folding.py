"""Fold the rows that differ only in a block's number into one, such as blocks.{0..11}.norm."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

# A number that stands alone between separators, unlike that of "norm1".
_NUMBER = re.compile(r"(?<![^./_ ])(0|[1-9][0-9]{0,8})(?![^./_,])")
_GAP = "\0\0"


def fold(rows: Iterable[Sequence[str]]) -> list[tuple[tuple[str, ...], int]]:
    """Each folded row, with how many it stands for. The first cell is a tensor's name."""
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
    """The first number of each name in the cell, if it is the block's."""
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

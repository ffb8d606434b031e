"""Patterns for tensor names.

{i}              a block's number
{weight,bias}    one rule for each word; the lists on a rule's two sides pair up
(new|old)        aliases: all are read, and the first is written
*                any text, in a rule that has no tensor to write
"""

import re
from collections.abc import Iterable, Iterator, KeysView
from fnmatch import fnmatchcase
from itertools import islice, product
from math import prod
from typing import Generic, TypeVar

from streamvit.errors import Error

T = TypeVar("T")

INDEX = "{i}"

_WORDS = re.compile(r"\{([^{},]*,[^{}]*)\}")
_ALIASES = re.compile(r"\(([^()|]*\|[^()]*)\)")
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,5})(?![0-9])")
_MOST_NUMBERS = 8  # In one name, that may be the block's.
_MOST_VARIANTS = 64


def expand(*patterns: str) -> list[tuple[str, ...]]:
    """The patterns once for each word of their lists."""
    if not any("," in pattern for pattern in patterns):
        return [patterns]
    pieces = [_WORDS.split(pattern) for pattern in patterns]
    if len({tuple(words.count(",") for words in each[1::2]) for each in pieces}) > 1:
        raise Error("its two sides must have lists of the same length")
    return list(zip(*(_variants(each, ",") for each in pieces), strict=True))


def spellings(pattern: str) -> list[str]:
    """The pattern with each choice of its aliases."""
    return _variants(_ALIASES.split(pattern), "|") if "|" in pattern else [pattern]


def _variants(pieces: list[str], separator: str) -> list[str]:
    """Every second piece is a list of choices."""
    if len(pieces) == 1:
        return pieces
    choices = [
        [word.strip() for word in piece.split(separator)] if place % 2 else [piece]
        for place, piece in enumerate(pieces)
    ]
    if prod(map(len, choices)) > _MOST_VARIANTS:
        raise Error(f"it stands for more than {_MOST_VARIANTS} names")
    return ["".join(choice) for choice in product(*choices)]


def spell(pattern: str, index: int | None) -> str:
    """The name to write."""
    first = _ALIASES.sub(lambda aliases: aliases[1].partition("|")[0].strip(), pattern)
    return first.replace(INDEX, str(index))


def readings(name: str) -> Iterator[tuple[str, int | None]]:
    """The spellings that could stand for a name, each with the block number that it implies."""
    if INDEX not in name:
        yield name, None
        for number in islice(_NUMBER.finditer(name), _MOST_NUMBERS):
            yield name[: number.start()] + INDEX + name[number.end() :], int(number[0])


class Matcher(Generic[T]):
    """Finds the first of many patterns that a name fits. Those with a `*` come last."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._exact: dict[str, T] = {}
        self._globs: dict[str, T] = {}
        for pattern, entry in entries:
            for spelling in spellings(pattern):
                (self._globs if "*" in spelling else self._exact).setdefault(spelling, entry)

    @property
    def exact_spellings(self) -> KeysView[str]:
        return self._exact.keys()

    def find(self, name: str) -> tuple[T, int | None] | None:
        """The pattern's entry, and the block number in the name."""
        for spelling, index in readings(name):
            if spelling in self._exact:
                return self._exact[spelling], index
        for (spelling, index), (glob, entry) in product(readings(name), self._globs.items()):
            if fnmatchcase(spelling, glob):
                return entry, index
        return None

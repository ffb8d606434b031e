"""Patterns for tensor names.

{i}, {e}         any one letter is a number: {i} is a block's, and {e} may be an expert's
{weight,bias}    one rule for each word; the lists on a rule's two sides pair up
(new|old)        aliases: all are read, and the first is written
*                any text, in a rule that has no tensor to write
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Generic, TypeVar

from streamvit.errors import Error

T = TypeVar("T")

Numbers = Mapping[str, int]  # By their letters.
# Names, as the text around their numbers, and then the numbers of each.
Census = Mapping[tuple[str, ...], Sequence[Sequence[str]]]

BLOCK = "i"

_WORDS = re.compile(r"\{([^{},]*,[^{}]*)\}")
_ALIASES = re.compile(r"\(([^()|]*\|[^()]*)\)")
_LETTER = re.compile(r"\{([a-z])\}")
_DIGITS = r"(?<![0-9])(?:0|[1-9][0-9]{0,5})(?![0-9])"
_NUMBER = re.compile(f"({_DIGITS})")
_NUMBER_OR_LETTER = re.compile(rf"({_DIGITS}|\{{[a-z]\}})")
_SYNTAX = re.compile(r"[{}()|]")
_MOST_VARIANTS = 64


def check(pattern: str) -> None:
    """Refuse a pattern whose syntax is wrong. Its {a,b} lists must be expanded first."""
    for spelling in spellings(pattern):
        if not spelling or _SYNTAX.search(_LETTER.sub("", spelling)):
            raise Error(
                "the name must be text with numbers as {i}, lists as {a,b} and aliases as (a|b), "
                "none within another"
            )


def check_writable(pattern: str) -> None:
    """Refuse a pattern unless each alias gives all the numbers of the name that is written."""
    check(pattern)
    if any(sorted(letters(each)) != sorted(set(letters(pattern))) for each in spellings(pattern)):
        raise Error("the name must have each of its numbers once, in every alias")


def runs_together(pattern: str) -> bool:
    """Does a number touch another digit, as in "fc1{i}" or "{i}{e}"? It could not be read."""
    marked = (_LETTER.sub("\0", each) for each in spellings(pattern))
    return any(re.search(r"\0[0-9\0]|[0-9]\0", each) for each in marked)


def expand(*patterns: str) -> list[tuple[str, ...]]:
    """Repeat the patterns once for each word of their lists."""
    if not any("," in pattern for pattern in patterns):
        return [patterns]
    pieces = [_WORDS.split(pattern) for pattern in patterns]
    if len({tuple(words.count(",") for words in each[1::2]) for each in pieces}) > 1:
        raise Error("its two sides must have lists of the same length")
    return list(zip(*(_variants(each, ",") for each in pieces), strict=True))


def expand_first(pattern: str) -> list[str]:
    """Repeat the pattern once for each word of its first list alone."""
    return _variants(_WORDS.split(pattern, maxsplit=1), ",")


@lru_cache(maxsize=1024)
def spellings(pattern: str) -> Sequence[str]:
    """List the pattern with each choice of its aliases."""
    return _variants(_ALIASES.split(pattern), "|")


def _variants(pieces: list[str], separator: str) -> list[str]:
    """Join the pieces in every way. Every second one is a list of choices."""
    if len(pieces) == 1:
        return pieces
    choices = [
        [word.strip() for word in piece.split(separator)] if place % 2 else [piece]
        for place, piece in enumerate(pieces)
    ]
    if prod(map(len, choices)) > _MOST_VARIANTS:
        raise Error(f"it stands for more than {_MOST_VARIANTS} names")
    return ["".join(choice) for choice in product(*choices)]


def letters(pattern: str) -> list[str]:
    return _LETTER.findall(pattern)


def spell(pattern: str, numbers: Numbers) -> str:
    """Make the name to write, in its first alias. A number that is not given is 0."""
    return _LETTER.sub(lambda letter: str(numbers.get(letter[1], 0)), spellings(pattern)[0])


def census_of(names: Iterable[str]) -> Census:
    """Group names by the text around their numbers, so that a table meets each text once."""
    census = defaultdict(list)
    for pieces in map(_NUMBER.split, names):
        census[tuple(pieces[::2])].append(pieces[1::2])
    return census


class Matcher(Generic[T]):
    """Finds the first of many patterns that a name fits. Those with a `*` come last."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._exact: dict[tuple[str, ...], list[tuple[list[str], T]]] = {}
        self._globs: list[tuple[str, T]] = []
        for pattern, entry in entries:
            for spelling in spellings(pattern):
                if "*" in spelling:
                    self._globs.append((spelling, entry))
                else:
                    pieces = _NUMBER_OR_LETTER.split(spelling)
                    self._exact.setdefault(tuple(pieces[::2]), []).append((pieces[1::2], entry))
        for rivals in self._exact.values():  # A number that is written out is the closer fit.
            rivals.sort(key=lambda rival: sum(not field.isdigit() for field in rival[0]))

    def find(self, name: str) -> tuple[T, Numbers] | None:
        """Find the entry of the pattern that fits, and the numbers in the name."""
        pieces = _NUMBER.split(name)
        if found := self._find_exact(tuple(pieces[::2]), pieces[1::2]):
            return found
        return next(((each, {}) for glob, each in self._globs if _glob(glob).match(name)), None)

    def meet(self, census: Census) -> Iterator[T]:
        """Yield the entry for each name that a pattern without a `*` fits."""
        for outline in self._exact.keys() & census.keys():
            found = (self._find_exact(outline, numbers) for numbers in census[outline])
            yield from (each[0] for each in found if each)

    def _find_exact(
        self, outline: tuple[str, ...], numbers: Sequence[str]
    ) -> tuple[T, Numbers] | None:
        for fields, entry in self._exact.get(outline, ()):
            pairs = [pair for pair in zip(fields, numbers, strict=True) if pair[0] != pair[1]]
            if not any(field.isdigit() for field, _ in pairs):
                return entry, {field[1]: int(number) for field, number in pairs}
        return None


@lru_cache(maxsize=1024)
def _glob(spelling: str) -> re.Pattern[str]:
    """Compile a pattern with a `*`, by fnmatch, whose expressions do not backtrack."""
    return re.compile(fnmatch.translate(_LETTER.sub("\0", spelling)).replace("\0", _DIGITS))

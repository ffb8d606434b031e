"""Where a sequence of bytes lies in a source or an output, when a format cuts it into pieces."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Self


@dataclass(frozen=True, slots=True)
class Extents:
    """One sequence of bytes that lies in a file in several pieces."""

    offsets: tuple[int, ...]
    ends: tuple[int, ...]  # Where each piece ends in the sequence.

    @classmethod
    def of(cls, pieces: Iterable[tuple[int, int]]) -> Self:
        """Make them from each piece's offset in the file, and its length."""
        offsets, lengths = zip(*pieces, strict=True)
        return cls(offsets, tuple(accumulate(lengths)))

    @classmethod
    def at(cls, place: "int | Extents", size: int) -> "Extents":
        return cls((place,), (size,)) if isinstance(place, int) else place

    @property
    def size(self) -> int:
        return self.ends[-1]

    def locate(self, start: int, length: int) -> Iterator[tuple[int, slice]]:
        """Yield each file offset of a stretch of the sequence, with the slice that lies there."""
        piece = bisect_right(self.ends, start)
        done = 0
        while done < length:
            within = start + done - (self.ends[piece - 1] if piece else 0)
            reached = min(length, self.ends[piece] - start)
            yield self.offsets[piece] + within, slice(done, reached)
            done = reached
            piece += 1

    def spans(self, start: int, length: int) -> Iterator[range]:
        """Yield the ranges of the file that a stretch of the sequence lies in."""
        for offset, piece in self.locate(start, length):
            yield range(offset, offset + piece.stop - piece.start)

    def locate_rows(self, starts: range, length: int) -> range | None:
        """Find the file offsets of evenly spaced rows, if they all lie in one piece."""
        span = starts[-1] + length - starts[0]
        offset, piece = next(self.locate(starts[0], span))
        return range(offset, offset + span, starts.step) if piece.stop == span else None

"""The bytes that were fetched as headers, kept so that they need not be fetched again."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

from streamvit.sizes import MIB

_MOST_BYTES = 16 * MIB  # Past this, a piece of header that is also data is fetched twice.
_OFFSET = itemgetter(0)


class Kept:
    def __init__(self) -> None:
        self._pieces: dict[str, list[tuple[int, bytes]]] = defaultdict(list)  # Sorted, and apart.
        self._room = _MOST_BYTES

    def add(self, key: str, offset: int, data: bytes) -> None:
        insort(self._pieces[key], (offset, data), key=_OFFSET)
        self._room -= len(data)

    def within(self, key: str, part: range) -> Iterator[tuple[int, bytes]]:
        pieces = self._pieces[key]
        first = max(bisect_right(pieces, part.start, key=_OFFSET) - 1, 0)
        for offset, data in pieces[first : bisect_left(pieces, part.stop, key=_OFFSET)]:
            start = max(offset, part.start)
            if inside := data[start - offset : part.stop - offset]:
                yield start, inside

    def gaps(self, key: str, part: range) -> Iterator[range]:
        position = part.start
        for offset, data in [*self.within(key, part), (part.stop, b"")]:
            if offset > position:
                yield range(position, offset)
            position = offset + len(data)

    def fitting(self, key: str, parts: Iterable[range]) -> Iterator[range]:
        """What is missing of these sorted parts, each byte once, until the room is used up."""
        room, reached = self._room, 0
        for part in parts:
            for gap in self.gaps(key, range(max(part.start, reached), part.stop)):
                room -= len(gap)
                if room < 0:
                    return
                yield gap
            reached = max(reached, part.stop)

    def run_to(self, key: str, offset: int) -> int:
        """How many bytes before `offset` are kept without a gap, in the last few pieces."""
        pieces = self._pieces[key]
        last, start = bisect_right(pieces, offset, key=_OFFSET), offset
        for earlier, data in reversed(pieces[max(last - 8, 0) : last]):
            if earlier + len(data) < start:
                break
            start = earlier
        return offset - start

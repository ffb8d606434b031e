"""A file as the parts of an upload. Each lies in a scratch file until its last byte has come."""

import threading
from bisect import bisect_right
from dataclasses import dataclass
from typing import IO

from streamvit.engine.plan import PlannedFile
from streamvit.errors import UsageError
from streamvit.io import system
from streamvit.io.remote.uploads import Upload
from streamvit.io.workspace import Buffer
from streamvit.sizes import MIB, show_size

# S3 takes 10,000 parts, of 5 MiB to 5 GiB but for the last. Some servers want them all alike.
_USUAL_PART, _MOST_PARTS = 16 * MIB, 10_000
_LARGEST_FILE = _MOST_PARTS * (5 << 30)


def parts_of(file: PlannedFile) -> list[range]:
    size = max(_USUAL_PART, -(-file.size // (_MOST_PARTS * MIB)) * MIB)
    return [range(file.size)[start : start + size] for start in range(0, file.size or 1, size)]


def check_fits(file: PlannedFile) -> None:
    if file.late:
        raise UsageError(
            f"{file.name} cannot be written to S3. It is a zip archive, whose headers hold the "
            "checksums of bytes that follow them, and a part that is uploaded cannot be changed. "
            "Write safetensors, or write to a disk and upload the result."
        )
    if file.size > _LARGEST_FILE:
        raise UsageError(
            f"{file.name} would have {show_size(file.size)}, which is more than an object of S3 "
            "can. Write a folder of shards."
        )


@dataclass
class _Filling:
    scratch: IO[bytes]
    missing: int


class PartWriter:
    """Writes a file as parts. The thread that fills one sends it, so few are ever in memory."""

    def __init__(
        self, file: PlannedFile, upload: Upload, kept: int, stopping: threading.Event
    ) -> None:
        """Start a file whose first parts are `kept` from an earlier run, and so passed over."""
        self._file, self._upload, self._stopping = file, upload, stopping
        self._parts = parts_of(file)
        self._unsent = set(range(kept, len(self._parts)))
        self._filling: dict[int, _Filling] = {}
        self._lock = threading.Lock()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            number = offset // len(self._parts[0])
            part = self._parts[number]
            piece, rest = rest[: part.stop - offset], rest[part.stop - offset :]
            if number in self._unsent:
                self._fill(number, offset - part.start, piece)
            offset += len(piece)

    def write_rows(self, offsets: range, rows: Buffer) -> None:
        for offset, row in zip(offsets, rows, strict=True):
            self.write(offset, row.data)

    def sync(self) -> None:
        """Do nothing: a part is safe once it is sent, and the journal knows of the last."""

    def finish(self) -> None:
        self.complete_to(self._file.size)
        assert not self._unsent

    def close(self) -> None:
        for each in self._filling.values():
            each.scratch.close()

    def complete_to(self, offset: int) -> None:
        """Send the parts before this offset that no tensor reaches into, as a vocabulary's."""
        with self._lock:
            idle = [n for n in self._unsent if n not in self._filling]
        for number in sorted(n for n in idle if self._parts[n].stop <= offset):
            if sum(map(len, self._literals_in(number).values())) == len(self._parts[number]):
                self._fill(number, 0, b"")

    def _fill(self, number: int, offset: int, data: bytes | memoryview) -> None:
        with system.using_scratch(None):
            with self._lock:
                filling = self._filling.get(number) or self._start(number)
            system.write_at(filling.scratch.fileno(), offset, data)
            with self._lock:
                filling.missing -= len(data)
                if filling.missing:
                    return
            self._upload.send(number, filling.scratch, self._stopping)
        with self._lock:
            self._unsent.remove(number)
            self._filling.pop(number).scratch.close()

    def _start(self, number: int) -> _Filling:
        filling = _Filling(system.scratch_file(None), len(self._parts[number]))
        self._filling[number] = filling
        for offset, literal in self._literals_in(number).items():
            system.write_at(filling.scratch.fileno(), offset, literal)
            filling.missing -= len(literal)
        return filling

    def _literals_in(self, number: int) -> dict[int, memoryview]:
        """Return the literal bytes of a part, by their offsets in it."""
        part, literals = self._parts[number], self._file.literals
        first, last = (
            bisect_right(literals, at, key=lambda it: it[0]) for at in (part.start, part.stop)
        )
        found = {}
        for offset, literal in literals[max(first - 1, 0) : last]:
            start = max(offset, part.start)
            if inside := memoryview(literal)[start - offset : part.stop - offset]:
                found[start - part.start] = inside
        return found

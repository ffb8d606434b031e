"""How far a run has come, so that the next can go on from there.

Each line is a CRC-32 and a JSON object. The first names the plan, and each later one is a mark,
written once all before it is safe. A line that a power cut has torn ends the journal.
"""

import json
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol

from streamvit.engine.budget import Budget
from streamvit.engine.plan import Plan, storages_of
from streamvit.io.files import Checksum, checksums_of
from streamvit.io.workspace import Buffer

_VERSION = 2  # Of the lines' form, which the first one states.


@dataclass(frozen=True)
class Mark:
    file: int = 0  # The files before this one are whole.
    units: int = 0  # So are this many of its units.
    checksums: int = 0  # This many of the source's own have been verified.
    crcs: Mapping[str, int] = field(default_factory=dict)  # Each tensor's, over those units.


class Writer(Protocol):
    """One planned file, whose literal bytes it writes itself. Any thread may write the rest."""

    def write(self, offset: int, data: bytes | memoryview) -> None: ...

    def write_rows(self, offsets: range, rows: Buffer) -> None: ...

    def complete_to(self, offset: int) -> None:
        """Take the hint that the work has come as far as this offset."""

    def sync(self) -> None:
        """Make what is written outlast the run, since a mark will say so."""


# It opens the journal of one file on another machine, so it is plain data.
Share = Callable[[], AbstractContextManager["Journal"]]


class Journal(ABC):
    """Where a plan's files are made, on a disk or in a bucket, with the marks of how far."""

    plan: Plan

    @property
    def folder(self) -> Path | None:
        """The folder that the files lie in, if they are on a disk."""
        return None

    @property
    def last_mark(self) -> Mark:
        return marks_between(self.plan)[-1]

    @abstractmethod
    def begin(self) -> Mark:
        """Return where to start, and throw away the work of another plan or source."""

    @abstractmethod
    def record(self, mark: Mark) -> None:
        """Add a mark. Its `crcs` need hold only those that have changed since the last."""

    @abstractmethod
    def writer(
        self, start: Mark, budget: Budget, stopping: threading.Event
    ) -> AbstractContextManager[Writer]:
        """Open the file of this mark, which is whole once the block ends well."""

    @abstractmethod
    def share(self, number: int) -> Share:
        """Set one file aside for a worker of a cluster, who makes it alone."""

    @abstractmethod
    def gather(self, number: int, mark: Mark) -> None:
        """Take that file from its worker. All before it have been taken, which `mark` says."""

    def _heading(self) -> dict[str, Any]:
        """Make the first line, for a journal whose path says which plan it is for."""
        return {"version": _VERSION}

    def _marks_in(self, lines: Iterable[bytes]) -> list[Mark]:
        """Read the marks that this run can go on from. Another plan's journal has none."""
        whole = takewhile(lambda line: line == _line(line[9:-1]), lines)
        entries = (json.loads(line[9:]) for line in whole)
        first = next(entries, None)  # With no journal, the digest is not needed yet.
        marks = [Mark(**entry) for entry in entries] if first and first == self._heading() else []
        return _vouched_for(marks, self.plan)


def marks_between(plan: Plan) -> list[Mark]:
    """List a mark before each file and after the last, where all so far has been verified."""
    marks, passed = [Mark()], set[Checksum]()
    for number, file in enumerate(plan, start=1):
        passed.update(checksums_of(storages_of([file])))
        marks.append(Mark(number, checksums=len(passed)))
    return marks


def line_of(entry: Mark | Mapping[str, Any]) -> bytes:
    return _line(json.dumps(asdict(entry) if isinstance(entry, Mark) else entry).encode())


def _line(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _vouched_for(marks: list[Mark], plan: Plan) -> list[Mark]:
    """Keep the marks before the first byte from a server whose checksum had not passed.

    A later run would check what it fetches then, and not what this one wrote. To write those bytes
    again costs little, since the checksum needs them fetched again in any case.
    """
    doubtful = checksums_of(storages_of(plan))[marks[-1].checksums :] if marks else []
    if not (remote := {each for each in doubtful if each.file.is_remote}):
        return marks
    for number, file in enumerate(plan):
        for unit in file.units():
            if not remote.isdisjoint(checksums_of(unit.tensors[0].array.storages())):
                return [mark for mark in marks if (mark.file, mark.units) <= (number, unit.number)]
    return marks


def last_of(marks: Sequence[Mark]) -> Mark:
    """Return the last mark, with all the CRCs of its file."""
    last = marks[-1] if marks else Mark()
    own = (mark.crcs for mark in marks if mark.file == last.file)
    return replace(last, crcs={name: crc for each in own for name, crc in each.items()})

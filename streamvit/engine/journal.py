"""How far a run has come, so that the next can go on from there.

Each line is a CRC-32 and a JSON object. The first names the plan, and each later one is a mark,
written once all before it is on disk. A line that a power cut has torn ends the journal.
"""

import json
import os
import shutil
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from streamvit.engine.fingerprint import Stamps, fingerprint
from streamvit.engine.plan import Plan
from streamvit.engine.stage import Stage
from streamvit.engine.system import sync_folder

_VERSION = 1


@dataclass(frozen=True)
class Mark:
    file: int = 0  # The files before this one are whole.
    units: int = 0  # So are this many of its units.
    checksums: int = 0  # This many of the source's own have been verified.
    crcs: Mapping[str, int] = field(default_factory=dict)  # Each tensor's, over those units.


@dataclass(frozen=True)
class Journal:
    stage: Stage
    plan: Plan
    stamps: Stamps

    @cached_property
    def _heading(self) -> dict[str, Any]:
        return {"version": _VERSION, "plan": fingerprint(self.plan, self.stamps)}

    def begin(self) -> Mark:
        """Where to start. The work of another plan, or of another source, is thrown away."""
        mark, length = self._read()
        if mark != Mark() and self._files_bear_out(mark):
            os.truncate(self.stage.journal, length)
            return mark
        # The journal must not outlast its files, even through a power cut.
        self.stage.journal.unlink(missing_ok=True)
        sync_folder(self.stage.path)
        shutil.rmtree(self.stage.new, ignore_errors=True)
        self.stage.new.mkdir()
        return Mark()

    def record(self, mark: Mark) -> None:
        """`mark.crcs` need hold only those that have changed since the last mark."""
        with self.stage.journal.open("ab") as journal:
            is_new = journal.tell() == 0
            for entry in [self._heading, asdict(mark)] if is_new else [asdict(mark)]:
                journal.write(_line(json.dumps(entry).encode()))
            journal.flush()
            os.fsync(journal.fileno())
        if is_new:
            sync_folder(self.stage.path)

    def _read(self) -> tuple[Mark, int]:
        """The last mark, with all the CRCs of its file, and where its line ends."""
        mark, crcs, length = Mark(), dict[str, int](), 0
        entries = self._entries()
        heading, _ = next(entries, (None, 0))
        if heading is not None and heading == self._heading:
            for entry, end in entries:
                if entry["file"] != mark.file:
                    crcs.clear()
                mark, length = Mark(**entry), end
                crcs |= mark.crcs
        return replace(mark, crcs=crcs), length

    def _entries(self) -> Iterator[tuple[Any, int]]:
        with suppress(FileNotFoundError), self.stage.journal.open("rb") as journal:
            while (line := journal.readline()) == _line(text := line[9:-1]):
                yield json.loads(text), journal.tell()

    def _files_bear_out(self, mark: Mark) -> bool:
        try:
            for file in self.plan[: mark.file + bool(mark.units)]:
                status = (self.stage.new / file.name).lstat()
                if not stat.S_ISREG(status.st_mode) or status.st_size != file.size:
                    return False
        except OSError:
            return False
        return True


def _line(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)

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
from typing import Any

from streamvit.engine.plan import DIGEST_VERSION, Plan, Stamps, digest_of
from streamvit.engine.work_folder import WorkFolder
from streamvit.io.system import sync_folder


@dataclass(frozen=True)
class Mark:
    file: int = 0  # The files before this one are whole.
    units: int = 0  # So are this many of its units.
    checksums: int = 0  # This many of the source's own have been verified.
    crcs: Mapping[str, int] = field(default_factory=dict)  # Each tensor's, over those units.


@dataclass(frozen=True)
class Journal:
    folder: WorkFolder
    plan: Plan
    stamps: Stamps

    def _heading(self, version: int = DIGEST_VERSION) -> dict[str, Any]:
        """The versions differ only in their digests."""
        return {"version": version, "plan": digest_of(self.plan, self.stamps, version)}

    def begin(self) -> Mark:
        """Where to start. The work of another plan, or of another source, is thrown away."""
        mark, length = self._read()
        if mark != Mark() and self._files_bear_out(mark):
            os.truncate(self.folder.journal, length)
            return mark
        # The journal must not outlast its files, even through a power cut.
        self.folder.journal.unlink(missing_ok=True)
        sync_folder(self.folder.path)
        shutil.rmtree(self.folder.new, ignore_errors=True)
        self.folder.new.mkdir()
        return Mark()

    def record(self, mark: Mark) -> None:
        """`mark.crcs` need hold only those that have changed since the last mark."""
        with self.folder.journal.open("ab") as journal:
            is_new = journal.tell() == 0
            for entry in [self._heading(), asdict(mark)] if is_new else [asdict(mark)]:
                journal.write(_line(json.dumps(entry).encode()))
            journal.flush()
            os.fsync(journal.fileno())
        if is_new:
            sync_folder(self.folder.path)

    def _read(self) -> tuple[Mark, int]:
        """The last mark, with all the CRCs of its file, and where its line ends."""
        mark, crcs, length = Mark(), dict[str, int](), 0
        entries = self._entries()
        heading: Any
        heading, _ = next(entries, ({}, 0))
        version = heading.get("version")
        if version in range(1, DIGEST_VERSION + 1) and heading == self._heading(version):
            for entry, end in entries:
                if entry["file"] != mark.file:
                    crcs.clear()
                mark, length = Mark(**entry), end
                crcs |= mark.crcs
        return replace(mark, crcs=crcs), length

    def _entries(self) -> Iterator[tuple[Any, int]]:
        with suppress(FileNotFoundError), self.folder.journal.open("rb") as journal:
            while (line := journal.readline()) == _line(text := line[9:-1]):
                yield json.loads(text), journal.tell()

    def _files_bear_out(self, mark: Mark) -> bool:
        try:
            for file in self.plan[: mark.file + bool(mark.units)]:
                status = (self.folder.new / file.name).lstat()
                if not stat.S_ISREG(status.st_mode) or status.st_size != file.size:
                    return False
        except OSError:
            return False
        return True


def _line(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)

"""The journal of a work folder, and the writer of each file in it."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from streamvit.engine.budget import Budget
from streamvit.engine.disk import work_folder
from streamvit.engine.disk.work_folder import WorkFolder, remove_tree
from streamvit.engine.journal import Journal, Mark, Share, last_of, line_of
from streamvit.engine.plan import Plan, PlannedFile, Stamps, digest_of, stamp_sources
from streamvit.errors import UsageError, explaining
from streamvit.io import system
from streamvit.io.workspace import Buffer

_STEPS_AHEAD = 8
_PAGE = 4096


@dataclass(frozen=True)
class DiskJournal(Journal):
    work: WorkFolder
    plan: Plan
    stamps: Stamps

    @property
    def folder(self) -> Path:
        return self.work.new

    @cached_property
    def _digest(self) -> str:
        return digest_of(self.plan, self.stamps, with_tools=True)

    def _heading(self) -> dict[str, Any]:
        return {**super()._heading(), "plan": self._digest}

    def begin(self) -> Mark:
        for path in self.work.shares.glob("*"):
            if path.name != self._digest:
                remove_tree(path)
        lines = []
        with suppress(FileNotFoundError):
            lines = self.work.journal.read_bytes().splitlines(keepends=True)
        marks = self._marks_in(lines)
        if (mark := last_of(marks)) != Mark() and self._files_bear_out(mark):
            os.truncate(self.work.journal, sum(map(len, lines[: 1 + len(marks)])))
            return mark
        # The journal must not outlast its files, even through a power cut.
        self.work.journal.unlink(missing_ok=True)
        system.sync_folder(self.work.path)
        remove_tree(self.folder)
        self.folder.mkdir()
        return Mark()

    def record(self, mark: Mark) -> None:
        self.work.check_held()
        with self.work.journal.open("ab") as journal:
            is_new = journal.tell() == 0
            journal.write((line_of(self._heading()) if is_new else b"") + line_of(mark))
            journal.flush()
            system.sync_file(journal.fileno())
        if is_new:
            system.sync_folder(self.work.path)

    def _files_bear_out(self, mark: Mark) -> bool:
        try:
            for file in self.plan[: mark.file + bool(mark.units)]:
                status = (self.folder / file.name).lstat()
                if not stat.S_ISREG(status.st_mode) or status.st_size != file.size:
                    return False
        except OSError:
            return False
        return True

    @contextmanager
    def writer(
        self, start: Mark, budget: Budget, stopping: threading.Event
    ) -> Iterator["_DiskWriter"]:
        file = self.plan[start.file]
        path = self._place_of(file)
        if not start.units:
            path.unlink(missing_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            system.reserve(descriptor, file.size)
            os.ftruncate(descriptor, file.size)
            writer = _DiskWriter(descriptor, budget.unwritten)
            for offset, literal in file.literals:
                writer.write(offset, literal)
            yield writer
            writer.sync()
            self.work.check_held()
        finally:
            os.close(descriptor)

    def _place_of(self, file: PlannedFile) -> Path:
        self.work.check_held()
        path = self.folder / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _share_of(self, number: int) -> Path:
        """Name a worker's folder. It is under the digest, where an older run spoils nothing."""
        return self.work.shares.absolute() / self._digest / str(number)

    def share(self, number: int) -> Share:
        path = self._share_of(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        return partial(_opened, path, self.plan[number])

    def gather(self, number: int, mark: Mark) -> None:
        file = self.plan[number]
        (WorkFolder(self._share_of(number)).new / file.name).rename(place := self._place_of(file))
        system.sync_folder(place.parent)
        self.record(mark)


@contextmanager
def _opened(path: Path, file: PlannedFile) -> Iterator[Journal]:
    with explaining(f"write {file.name} in {path}"):
        if not path.parent.is_dir():
            raise UsageError(
                f"A worker does not see {path.parent}. Write to a folder that all workers share "
                "under that path, or to S3."
            )
        with work_folder.locked(path, file.name) as work:
            yield DiskJournal(work, [file], stamp_sources([file]))


class _DiskWriter:
    """Writes a file, and sends it to disk as it grows."""

    def __init__(self, descriptor: int, unwritten: int) -> None:
        """Start a file of which about `unwritten` bytes may wait for the disk."""
        self._descriptor = descriptor
        self._step = max(unwritten // _STEPS_AHEAD // _PAGE, 1) * _PAGE
        self._sent = self._settled = 0

    def write(self, offset: int, data: bytes | memoryview) -> None:
        system.write_at(self._descriptor, offset, data)

    def write_rows(self, offsets: range, rows: Buffer) -> None:
        system.write_rows(self._descriptor, offsets, rows)

    def complete_to(self, offset: int) -> None:
        """Send the file to disk up to this offset, and wait while the disk is far behind."""
        offset -= offset % self._step
        if offset > self._sent:
            system.start_write_back(self._descriptor, self._sent, offset)
            self._sent = offset
        if (behind := offset - _STEPS_AHEAD * self._step) > self._settled:
            system.finish_write_back(self._descriptor, self._settled, behind)
            self._settled = behind

    def sync(self) -> None:
        system.sync_file(self._descriptor)

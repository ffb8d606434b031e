"""The hidden folder in which an output is made, on the output's own file system.

Its name is fixed and it is locked, so two runs cannot mix, and a run clears what a killed one left.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from streamvit.errors import Error


@dataclass(frozen=True)
class Stage:
    path: Path

    @property
    def new(self) -> Path:
        return self.path / "new"

    @property
    def _old(self) -> Path:
        return self.path / "old"

    @property
    def _record(self) -> Path:
        """Exists only while a swap is under way."""
        return self.path / "swap.json"

    def swap(self, leaving: Sequence[str], arriving: Sequence[str]) -> None:
        """Replace files beside the stage with new ones. `clear` undoes a swap that breaks off."""
        self._old.mkdir()
        with (self.new / self._record.name).open("w") as record:
            json.dump([leaving, arriving], record)
            record.flush()
            os.fsync(record.fileno())
        Path(record.name).replace(self._record)
        sync_folder(self.path)
        for origin, destination in self._moves(leaving, arriving):
            origin.rename(destination)
        sync_folder(self.path.parent)
        self._record.unlink()
        sync_folder(self.path)

    def clear(self) -> None:
        if self._record.exists():
            # Backwards, so that a name is free again by the time that its older file returns.
            for origin, destination in reversed(self._moves(*json.loads(self._record.read_text()))):
                if os.path.lexists(destination) and not os.path.lexists(origin):
                    destination.rename(origin)
            sync_folder(self.path.parent)
            self._record.unlink()
        for folder in (self.new, self._old):
            shutil.rmtree(folder, ignore_errors=True)

    def _moves(self, leaving: Sequence[str], arriving: Sequence[str]) -> list[tuple[Path, Path]]:
        home = self.path.parent
        return [
            (origin / Path(name).name, destination / Path(name).name)
            for names, origin, destination in [
                (leaving, home, self._old),
                (arriving, self.new, home),
            ]
            for name in names
        ]


@contextmanager
def locked_stage(path: Path, output: Path) -> Iterator[Stage]:
    busy = Error(f"Another run is writing {output}. Wait for it, or choose another output.")
    path.mkdir(exist_ok=True)
    if path.is_symlink():
        raise Error(f"{path} is a link, where streamvit needs a folder of its own. Remove it.")
    with (path / "lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:
            pass  # This file system has no locks.
        if os.fstat(lock.fileno()).st_nlink == 0:  # Its owner removed it a moment ago.
            raise busy
        stage = Stage(path)
        stage.clear()
        try:
            stage.new.mkdir()
            yield stage
        finally:
            stage.clear()
            (path / "lock").unlink(missing_ok=True)
            with suppress(OSError):
                path.rmdir()


def sync_folder(folder: Path) -> None:
    # Not every file system can, and the files themselves are already safe.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""The hidden folder in which an output is made, on the output's own file system.

Its name is fixed and it is locked, so two runs cannot mix, and a run finds what a killed one left.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from streamvit.engine import swap, system
from streamvit.errors import Error, TransientError


@dataclass(frozen=True)
class Stage:
    path: Path

    @property
    def new(self) -> Path:
        return self.path / "new"

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    def holds_work(self) -> bool:
        return self.journal.is_file() and any(path.exists() for path in self.new.glob("*"))

    def size_on_disk(self) -> int:
        return sum(path.lstat().st_blocks * 512 for path in self.new.rglob("*"))

    def tidy(self) -> None:
        """Remove all but the work that a later run can go on with."""
        swap.settle(self.path)
        kept = {self.lock, self.journal, self.new} if self.holds_work() else {self.lock}
        for path in sorted(self.path.iterdir()):
            if path.is_symlink() or (path not in kept and not path.is_dir()):
                path.unlink()
            elif path not in kept:
                shutil.rmtree(path, ignore_errors=True)


@contextmanager
def locked_stage(path: Path, output: Path) -> Iterator[Stage]:
    busy = TransientError(
        f"Another run is writing {output}. Wait for it, or choose another output."
    )
    stage = Stage(path)
    path.mkdir(exist_ok=True)
    if path.is_symlink():
        raise Error(f"{path} is a link, where streamvit needs a folder of its own. Remove it.")
    with stage.lock.open("ab") as lock:
        # Without a link, its owner removed it a moment ago.
        if not system.try_lock(lock.fileno()) or os.fstat(lock.fileno()).st_nlink == 0:
            raise busy
        try:
            stage.tidy()
            yield stage
        finally:
            stage.tidy()
            stage.lock.unlink(missing_ok=True)
            with suppress(OSError):
                path.rmdir()

"""The hidden folder in which an output is made, and the swap that brings its files out.

It lies on the output's own file system. Its name is fixed and it is locked, so two runs cannot
mix, and a run finds what a killed one left.

In a folder that exists, several entries must change together. The older ones first move into
`current`, and each leaves a link to there in its place. The new ones then become `current` in one
step, and move out. So whenever the run is killed, the folder reads as one whole checkpoint, and
to move out what `current` holds puts it right. A file system without links, or that cannot
exchange two names, takes the same steps, and meanwhile shows entries as missing, never as mixed.
"""

import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from streamvit.errors import Error, ExternalError, LockedError
from streamvit.io import system

_OLDER = ".older"  # Marks the folder of the older entries, under whichever name it has.


@dataclass(frozen=True)
class WorkFolder:
    path: Path
    holder: str = ""  # The name of an empty file, by which the run that has locked it knows it.

    @property
    def new(self) -> Path:
        return self.path / "new"

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def shares(self) -> Path:
        """The folder of a cluster's workers, in which each has a work folder of its own."""
        return self.path / "shares"

    def is_held(self) -> bool:
        """Is it still ours? Someone may have deleted it, and another run made it anew."""
        return (self.path / self.holder).is_file()

    def check_held(self) -> None:
        if not self.is_held():
            raise ExternalError(
                f"{self.path} was deleted while this run was writing in it. Run it again.",
                kind="not-found",
            )

    def holds_work(self) -> bool:
        has_own = self.journal.is_file() and any(path.exists() for path in self.new.glob("*"))
        return has_own or any(self.shares.glob("*/*/journal"))

    def give_up(self) -> None:
        """Remove the journals, so that `tidy` keeps nothing."""
        if self.is_held():
            self.journal.unlink(missing_ok=True)
            remove_tree(self.shares)

    def take_over(self, other: "WorkFolder") -> None:
        """Move another folder's work here if this has none and they share a disk, journal last."""
        if other.holds_work() and not self.holds_work():
            for path in (other.new, other.shares, other.journal):
                with suppress(OSError):
                    path.rename(self.path / path.name)
        other.give_up()

    def size_on_disk(self) -> int:
        paths = (*self.new.rglob("*"), *self.shares.rglob("*"))
        return sum(path.lstat().st_blocks * 512 for path in paths)

    def tidy(self) -> None:
        """Remove all but the work that a later run can go on with."""
        self._settle()
        work = (self.journal, self.new, self.shares) if self.holds_work() else ()
        kept = {self.lock, self.path / self.holder, *work}
        for path in sorted(self.path.iterdir()):
            if path.is_symlink() or (path not in kept and not path.is_dir()):
                path.unlink()
            elif path not in kept:
                remove_tree(path)

    def swap(self, leaving: Sequence[str], arriving: Sequence[str]) -> None:
        """Exchange the entries. The one that lists the others must leave first and arrive last."""
        home, current, coming = self.path.parent, self.path / "current", self.path / "next"
        current.mkdir()
        (current / _OLDER).touch()
        system.sync_folder(self.path)
        for name in leaving:
            self._leave_link(current / name)
            _move(home / name, current / name)
        for name in set(arriving).difference(leaving):
            self._leave_link(home / name)
        # Out of `new` first, or the journal would come to vouch for the older entries there.
        self.new.rename(coming)
        for folder in (current, home, self.path):
            system.sync_folder(folder)
        if not system.exchange(current, coming):
            current.rename(self.path / "old")
            coming.rename(current)
        system.sync_folder(self.path)
        self._move_out(arriving)

    def _settle(self) -> None:
        """Finish or undo a swap that broke off."""
        self._settle_version_1()
        current, coming = self.path / "current", self.path / "next"
        if (self.path / "old").exists() and coming.exists() and not current.exists():
            coming.rename(current)
        if (current / _OLDER).exists() and coming.exists():
            coming.rename(self.new)  # The journal vouches for it again.
        if current.is_dir():
            names = sorted(set(os.listdir(current)) - {_OLDER})
            places = (self.path.parent / name for name in names)
            vacant = [
                each for each in places if self.is_our_link(each) or not os.path.lexists(each)
            ]
            self._move_out(each.name for each in vacant)

    def _move_out(self, names: Iterable[str]) -> None:
        home = self.path.parent
        for name in names:
            _move(self.path / "current" / name, home / name)
        for path in filter(self.is_our_link, sorted(home.iterdir())):
            path.unlink()  # It leads nowhere: the checkpoint that stays has no such entry.
        system.sync_folder(home)

    def _leave_link(self, path: Path) -> None:
        with suppress(OSError):
            path.symlink_to(Path(self.path.name, "current", path.name))

    def is_our_link(self, path: Path) -> bool:
        return path.is_symlink() and path.readlink() == Path(self.path.name, "current", path.name)

    def _settle_version_1(self) -> None:
        """Settle a swap of the first release: it left links, or a list of renames."""
        home, record = self.path.parent, self.path / "swap.json"
        if record.exists():
            leaving, arriving = json.loads(record.read_text())
            moves = [(home / Path(name).name, self.new) for name in reversed(arriving)]
            moves += [(self.path / "old" / Path(name).name, home) for name in reversed(leaving)]
            for path, folder in moves:
                if os.path.lexists(path) and not os.path.lexists(folder / path.name):
                    path.rename(folder / path.name)
            system.sync_folder(home)
            record.unlink()
        links = [path for path in (self.path / "next", self.path / "current") if path.is_symlink()]
        if links and not any(map(self.is_our_link, home.iterdir())):
            for link in links:
                link.unlink()


def _move(origin: Path, destination: Path) -> None:
    """Rename an entry. It trades places with a link of ours, so that no name is ever missing."""
    if not (os.path.lexists(destination) and system.exchange(origin, destination)):
        destination.unlink(missing_ok=True)
        origin.rename(destination)


def remove_tree(path: Path) -> None:
    """Remove a folder, even one that is read-only, as an older output's may be."""
    for folder, _, _ in () if path.is_symlink() else os.walk(path):
        with suppress(OSError):
            os.chmod(folder, stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)


@contextmanager
def locked(path: Path, output: object) -> Iterator[WorkFolder]:
    folder = WorkFolder(path, f"run-{os.urandom(8).hex()}")
    path.mkdir(exist_ok=True)
    if path.is_symlink():
        raise Error(
            f"{path} is a link, where streamvit needs a folder of its own. Remove it.",
            kind="exists",
        )
    try:
        with folder.lock.open("ab") as lock:
            # Without a link, its owner removed it a moment ago.
            if not system.try_lock(lock.fileno()) or os.fstat(lock.fileno()).st_nlink == 0:
                raise LockedError(
                    f"Another run is writing {output}. Wait for it, or choose another output."
                )
            (path / folder.holder).touch()
            try:
                folder.tidy()
                yield folder
            finally:
                if folder.is_held():
                    folder.tidy()
                    (path / folder.holder).unlink()
                    folder.lock.unlink(missing_ok=True)
    finally:
        # Only now, since NFS keeps a deleted file under another name for as long as it is open.
        with suppress(OSError):
            path.rmdir()

"""What an output may replace, and how it appears under its name: whole, and on disk."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from streamvit.engine.destination import Destination, say_work_is_kept, spoils_work, work_name
from streamvit.engine.disk import work_folder
from streamvit.engine.disk.journal import DiskJournal
from streamvit.engine.disk.work_folder import WorkFolder
from streamvit.engine.journal import Journal
from streamvit.engine.plan import Plan, stamp_sources
from streamvit.errors import Error, ExistsError, ExternalError, explaining
from streamvit.io.system import sync_folder
from streamvit.sizes import show_size

_obstacle = partial(Error, kind="exists")


@dataclass(frozen=True)
class DiskDestination(Destination):
    path: Path
    home: Path

    @property
    def beside(self) -> Path:
        """The work folder of one file or of a new folder, which lies beside it."""
        return self.path.parent / work_name(self.path.name)

    def work_path(self) -> Path:
        # A folder that exists may be a mount point, or be the only one that can be written.
        is_inside = self.is_folder and self.path.is_dir()
        return self.path / work_name() if is_inside else self.beside

    def check(self, plan: Plan) -> None:
        with explaining(f"write {self.path}"):
            work = WorkFolder(self.work_path())
            nearest = _nearest_folder(work.path.parent)
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            self._replaced(plan)
            _check_space(self.path, nearest, work, plan)

    @contextmanager
    def publishing(self, plan: Plan) -> Iterator[Journal]:
        stamps = stamp_sources(plan)
        with explaining(f"write {self.path}"):
            with self._working() as work:
                self._replaced(plan)
                _check_space(self.path, work.path, work, plan)
                journal = DiskJournal(work, plan, stamps)
                try:
                    yield journal
                    self._check_sources(plan, stamps)
                except BaseException as error:
                    if spoils_work(error):
                        work.give_up()
                    elif work.is_held() and work.holds_work():
                        say_work_is_kept(error, work.path)
                    raise
                if work.path == self.work_path():
                    return self._publish(plan, work)
                journal.record(journal.last_mark)
            # The output's folder was made meanwhile, and the files go into it from inside.
            with self._working() as work:
                if DiskJournal(work, plan, stamps).begin().file < len(plan):
                    raise ExternalError(f"{self.path} was made during the run. Run it again.")
                self._publish(plan, work)

    @contextmanager
    def _working(self) -> Iterator[WorkFolder]:
        path = self.work_path()
        with _parents_of(path.parent), work_folder.locked(path, self.path) as work:
            if path != self.beside and os.path.isdir(self.beside):
                with work_folder.locked(self.beside, self.path) as earlier:
                    work.take_over(earlier)  # It is from before the folder existed.
            yield work

    def clear_work(self) -> None:
        with explaining(f"write {self.path}"):
            for path in filter(os.path.isdir, (self.beside, self.work_path())):
                with work_folder.locked(path, self.path) as stale:
                    stale.give_up()

    def _older_entries(self) -> list[Path]:
        """List an older checkpoint's files, or else whatever has the output's name."""
        if self.older is None:
            return [self.path] if os.path.lexists(self.path) else []
        return [self.home / each.name for each in self.older(self.home)]

    def present_files(self) -> list[Path]:
        entries = self._older_entries() if self.home.is_dir() else [self.path]
        return [path for each in entries for path in (each, *each.rglob("*")) if path.is_file()]

    def _replaced(self, plan: Plan) -> Sequence[Path]:
        """List what publishing would replace, or refuse it."""
        if not os.path.lexists(self.home):
            return []
        strangers = set()
        if self.older is None or not self.is_folder:
            # A dry run may meet the links of a swap that was killed.
            paths = [each for each in self._older_entries() if each.exists() or not self.older]
            if odd := next((each for each in paths if each.exists() and not each.is_file()), None):
                raise _obstacle(f"{odd} exists, and is not a regular file. Choose another output.")
        elif self.path.is_dir():
            paths = self._older_entries()
            strangers = {self.path / name for name in _entries(plan)}.difference(paths)
        else:
            raise _obstacle(
                f"{self.path} is not a folder. Name another, or end the name with a suffix."
            )

        self.guard.check_replacing(plan, paths)
        for path in sorted(strangers):
            # A dry run may meet the links of a swap that was killed.
            if os.path.lexists(path) and not WorkFolder(self.work_path()).is_our_link(path):
                raise _obstacle(
                    f"{path} is in the way, and is no part of a checkpoint. Move it first."
                )
        if paths and not self.overwrite:
            raise ExistsError(paths[0])
        return paths

    def _publish(self, plan: Plan, work: WorkFolder) -> None:
        output = self.path
        replaced = self._replaced(plan)
        work.check_held()
        for path in filter(Path.is_file, replaced):
            with suppress(OSError):
                shutil.copymode(path, work.new / path.name)
        for folder in {folder for file in plan for folder in Path(file.name).parents}:
            sync_folder(work.new / folder)
        is_one_file = {*_entries(plan), *(path.name for path in replaced)} == {output.name}
        work.check_held()  # Again, since the disk may have taken long.
        if work.path == self.beside if self.is_folder else is_one_file:
            (work.new if self.is_folder else work.new / output.name).replace(output)
            sync_folder(output.parent)
        else:
            work.swap([path.name for path in replaced], _entries(plan))
        work.give_up()


def _entries(plan: Plan) -> list[str]:
    return list(dict.fromkeys(Path(file.name).parts[0] for file in plan))


def _check_space(output: Path, disk: Path, work: WorkFolder, plan: Plan) -> None:
    usage = shutil.disk_usage(disk)
    size = sum(file.size for file in plan) - work.size_on_disk()
    # Some network and FUSE file systems give no figures at all.
    if usage.total and usage.free < size:
        raise Error(
            f"{output} needs {show_size(size)}, and its disk has {show_size(usage.free)} free. "
            "Free some space, or write to another disk.",
            kind="disk",
        )


def _nearest_folder(home: Path) -> Path:
    nearest = next(filter(os.path.lexists, (home, *home.parents)), home)
    if not nearest.is_dir():
        raise _obstacle(f"{nearest} is not a folder, so it cannot hold the output. Choose another.")
    return nearest


@contextmanager
def _parents_of(home: Path) -> Iterator[None]:
    """Make the missing folders down to `home`, and take them back after a failure."""
    chain = [home, *home.parents]
    missing = chain[: chain.index(_nearest_folder(home))]
    try:
        home.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            sync_folder(folder.parent)
        yield
    except BaseException:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()
        raise

"""Where an output is made, and how it comes to appear under its name: whole, and on disk.

Files are written in a hidden staging folder, on the output's own file system. Its name is fixed
and it is locked, so two runs cannot mix, and a run clears what a killed one left.
"""

import fcntl
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from streamvit.engine.plan import PlannedFile
from streamvit.errors import Error, explaining
from streamvit.sizes import show_size


@contextmanager
def staging(
    output: Path,
    plan: Sequence[PlannedFile],
    *,
    older_files: re.Pattern[str] | None,
    overwrite: bool,
    protected: Sequence[Path],
) -> Iterator[Path]:
    """A folder to write the plan's files in. They are published if the block ends well.

    `older_files` is None where the output is one file. For a folder, it tells the files of an
    older checkpoint, which are replaced, from the others, which stay.
    """
    with explaining(f"write {output}"):
        _replaced(output, older_files, overwrite, protected)
        # A folder that exists may be a mount point, or be the only one that can be written.
        into_folder = older_files is not None and output.is_dir()
        home = output if into_folder else output.parent
        tag = zlib.crc32(b"" if into_folder else os.fsencode(output.name))
        with _parents_of(home), _locked(home / f".streamvit-{tag:08x}", output) as stage:
            _check_space(output, stage, sum(file.size for file in plan))
            new, old = stage / "new", stage / "old"
            new.mkdir()
            yield new

            replaced = _replaced(output, older_files, overwrite, protected)
            if older_files is None:
                (new / output.name).replace(output)
            elif not into_folder:
                _sync_folder(new)
                new.rename(output)
            else:
                # An index is the first to go and the last to come, so none ever names a mixture.
                old.mkdir()
                leaving = sorted(replaced, key=lambda path: path.suffix != ".json")
                moves = [(path, old / path.name) for path in leaving]
                _move_all(moves + [(new / file.name, output / file.name) for file in plan])
            _sync_folder(home)


def _replaced(
    output: Path, older_files: re.Pattern[str] | None, overwrite: bool, protected: Sequence[Path]
) -> list[Path]:
    """The files that publishing would replace, if it may."""
    if not os.path.lexists(output):
        return []
    if older_files is None:
        paths = [output]
    elif output.is_dir():
        paths = [path for path in sorted(output.iterdir()) if older_files.fullmatch(path.name)]
    else:
        raise Error(f"{output} is not a folder. Name another, or end the name with a suffix.")

    for path in filter(Path.exists, paths):
        if not path.is_file():
            raise Error(f"{path} exists, and is not a regular file. Choose another output.")
        if any(map(path.samefile, protected)):
            raise Error(f"The output would replace {path}, which is the source. Choose another.")
    if paths and not overwrite:
        raise Error(f"{paths[0]} exists. Use --overwrite to replace it, or choose another output.")
    return paths


def _check_space(output: Path, stage: Path, size: int) -> None:
    usage = shutil.disk_usage(stage)
    # Some network and FUSE file systems give no figures at all.
    if usage.total and usage.free < size:
        raise Error(
            f"{output} needs {show_size(size)}, and its disk has {show_size(usage.free)} free. "
            "Free some space, or write to another disk."
        )


@contextmanager
def _parents_of(home: Path) -> Iterator[None]:
    """Make the missing folders down to `home`, and take them back after a failure."""
    missing = [folder for folder in (home, *home.parents) if not folder.exists()]
    try:
        home.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            _sync_folder(folder.parent)
        yield
    except BaseException:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()
        raise


@contextmanager
def _locked(stage: Path, output: Path) -> Iterator[Path]:
    busy = Error(f"Another run is writing {output}. Wait for it, or choose another output.")
    stage.mkdir(exist_ok=True)
    if stage.is_symlink():
        raise Error(f"{stage} is a link, where streamvit needs a folder of its own. Remove it.")
    with (stage / "lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:
            pass  # This file system has no locks.
        if os.fstat(lock.fileno()).st_nlink == 0:  # Its owner removed it a moment ago.
            raise busy
        try:
            _clear(stage)
            yield stage
        finally:
            _clear(stage)
            (stage / "lock").unlink(missing_ok=True)
            with suppress(OSError):
                stage.rmdir()


def _clear(stage: Path) -> None:
    for name in ("new", "old"):
        shutil.rmtree(stage / name, ignore_errors=True)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Make every move, or none."""
    begun = []
    try:
        for origin, destination in moves:
            begun.append((origin, destination))
            origin.rename(destination)
    except BaseException:
        for origin, destination in reversed(begun):
            if not os.path.lexists(origin):
                destination.rename(origin)
        raise


def _sync_folder(folder: Path) -> None:
    # Not every file system can, and the files themselves are already safe.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

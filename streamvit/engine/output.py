"""What an output may replace, and how it appears under its name: whole, and on disk."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from streamvit.engine.plan import PlannedFile
from streamvit.engine.stage import locked_stage, sync_folder
from streamvit.errors import Error, explaining
from streamvit.sizes import show_size

# The entries of a folder that make up an older checkpoint.
Older = Callable[[Path], Sequence[Path]]


@contextmanager
def staging(
    output: Path,
    plan: Sequence[PlannedFile],
    *,
    older: Older | None,
    overwrite: bool,
    protected: Sequence[Path],
) -> Iterator[Path]:
    """A folder to write the plan's files in. They are published if the block ends well.

    `older` is None where the output is one file. In a folder, what it does not list stays.
    """
    arriving = list(dict.fromkeys(Path(file.name).parts[0] for file in plan))
    with explaining(f"write {output}"):
        # A folder that exists may be a mount point, or be the only one that can be written.
        into_folder = older is not None and output.is_dir()
        home = output if into_folder else output.parent
        tag = zlib.crc32(b"" if into_folder else os.fsencode(output.name))
        with _parents_of(home), locked_stage(home / f".streamvit-{tag:08x}", output) as stage:
            _replaced(output, arriving, older, overwrite, protected)
            _check_space(output, stage.path, sum(file.size for file in plan))
            yield stage.new

            replaced = _replaced(output, arriving, older, overwrite, protected)
            for path in replaced:
                with suppress(OSError):
                    shutil.copymode(path, stage.new / path.name)
            for folder in {(stage.new / file.name).parent for file in plan} | {stage.new}:
                sync_folder(folder)
            if into_folder:
                # An index is the first to go and the last to come, so none ever names a mixture.
                stage.swap([path.name for path in replaced], arriving)
            else:
                (stage.new / output.name if older is None else stage.new).replace(output)
                sync_folder(home)


def _replaced(
    output: Path,
    arriving: Sequence[str],
    older: Older | None,
    overwrite: bool,
    protected: Sequence[Path],
) -> Sequence[Path]:
    """What publishing would replace, if it may."""
    if not os.path.lexists(output):
        return []
    if older is None:
        paths: Sequence[Path] = [output]
        if output.exists() and not output.is_file():
            raise Error(f"{output} exists, and is not a regular file. Choose another output.")
    elif output.is_dir():
        if any(map(output.samefile, {path.parent for path in protected})):
            raise Error(f"{output} is the source's own folder. Choose another output.")
        paths = older(output)
        for path in sorted({output / name for name in arriving}.difference(paths)):
            if os.path.lexists(path):
                raise Error(f"{path} is in the way, and is no part of a checkpoint. Move it first.")
    else:
        raise Error(f"{output} is not a folder. Name another, or end the name with a suffix.")

    doomed = {_identity(path): path for path in paths if path.exists()}
    for part in filter(Path.exists, protected):
        for identity in doomed.keys() & map(_identity, [part, *part.resolve().parents]):
            raise Error(
                f"The output would replace {doomed[identity]}, which is the source. Choose another."
            )
    if paths and not overwrite:
        raise Error(f"{paths[0]} exists. Use --overwrite to replace it, or choose another output.")
    return paths


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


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
    for path in (home, *home.parents):
        if os.path.lexists(path) and not path.is_dir():
            raise Error(f"{path} is not a folder, so it cannot hold the output. Choose another.")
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

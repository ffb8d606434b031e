"""What an output may replace, and how it appears under its name: whole, and on disk."""

import os
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from streamvit.engine.plan import PlannedFile
from streamvit.engine.stage import locked_stage, sync_folder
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
        # A folder that exists may be a mount point, or be the only one that can be written.
        into_folder = older_files is not None and output.is_dir()
        home = output if into_folder else output.parent
        tag = zlib.crc32(b"" if into_folder else os.fsencode(output.name))
        with _parents_of(home), locked_stage(home / f".streamvit-{tag:08x}", output) as stage:
            _replaced(output, older_files, overwrite, protected)
            _check_space(output, stage.path, sum(file.size for file in plan))
            yield stage.new

            replaced = _replaced(output, older_files, overwrite, protected)
            for path in replaced:
                with suppress(OSError):
                    shutil.copymode(path, stage.new / path.name)
            if into_folder:
                # An index is the first to go and the last to come, so none ever names a mixture.
                replaced.sort(key=lambda path: path.suffix != ".json")
                stage.swap([path.name for path in replaced], [file.name for file in plan])
            else:
                sync_folder(stage.new)
                (stage.new / output.name if older_files is None else stage.new).replace(output)
                sync_folder(home)


def _replaced(
    output: Path, older_files: re.Pattern[str] | None, overwrite: bool, protected: Sequence[Path]
) -> list[Path]:
    """The files that publishing would replace, if it may."""
    if not os.path.lexists(output):
        return []
    if older_files is None:
        paths = [output]
    elif output.is_dir():
        if any(output.samefile(path.parent) for path in protected):
            raise Error(f"{output} is the source's own folder. Choose another output.")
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

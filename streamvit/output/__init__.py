"""Where an output goes: one file, a folder of shards, or a tree; and what it must not harm."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from streamvit.checkpoint.side_files import SideFiles
from streamvit.engine.destination import Destination, Older
from streamvit.engine.disk.publish import DiskDestination
from streamvit.errors import Error, UsageError, explaining
from streamvit.formats import FileFormat, Files, FolderFormat, FolderWriter, Format
from streamvit.formats.registry import SUFFIXES, folder_format, format_by_suffix
from streamvit.io.remote.paths import Location, RemotePath
from streamvit.options import OutputOptions
from streamvit.options.values import parse_output
from streamvit.output.guard import DataGuard
from streamvit.output.inputs import Inputs


@dataclass(frozen=True)
class Output:
    """Where the tensors go, and in what form."""

    path: Location
    format: Format
    writer: FileFormat | FolderWriter
    has_shards: bool = False
    inputs: Inputs = field(default_factory=Inputs)  # What it is made from, and may not replace.

    @property
    def is_folder(self) -> bool:
        return self.has_shards or isinstance(self.writer, FolderWriter)

    @property
    def home(self) -> Location:
        """The folder that its files lie in."""
        return self.path if self.is_folder else self.path.parent

    def path_of(self, name: str) -> Location:
        return self.home / name

    def destination(
        self, older: Older | None, overwrite: bool, local_files: Sequence[Path]
    ) -> Destination:
        """Make the place that the files are published to. `local_files` are the source's."""
        guard = DataGuard(self.home, self.is_folder, local_files, self.inputs)
        if isinstance(path := self.path, Path):
            home = path if self.is_folder else path.parent
            return DiskDestination(path, home, older, overwrite, guard)
        from streamvit.engine.bucket.publish import BucketDestination  # It needs the s3 extra.

        place = path if self.is_folder else path.parent
        return BucketDestination(path, place, older, overwrite, guard)


@dataclass(frozen=True)
class OutputFiles:
    beside: Files  # Those that hold no weights.
    weights: Files
    older: Older | None  # None for one file.
    wrapper: str = ""  # The key that the weights are under.
    as_loaded: SideFiles = field(default_factory=SideFiles)  # What a loader finds beside them.
    scope: str = ""  # The part of the model that the output gives when it is opened as a source.
    companions: Sequence[str] = ()  # The files of weights that hold the other parts.


def choose_output(given: str, options: OutputOptions) -> Output:
    """Tell from its name and --format whether the output is a file, shards or a tree."""
    path, chosen = parse_output(given), options.format
    if options.pipeline and options.max_shard_size:
        raise UsageError("--pipeline makes one shard for each stage. Leave --max-shard-size out.")
    sharding = "--pipeline" if options.pipeline else options.max_shard_size and "--max-shard-size"
    if isinstance(chosen, FolderFormat):
        if sharding or chosen.writer is None:
            raise UsageError(f"{chosen.name} has no shards. Leave {sharding} out.")
        if isinstance(path, RemotePath):
            raise UsageError(
                f"{chosen.name} cannot be written to S3. It has files for each tensor, and no "
                "index that could come last. Write safetensors, or upload it from a disk."
            )
        _check_folder(path, chosen)
        return Output(path, chosen, chosen.writer)

    # Path drops a trailing slash, so a folder that exists must count without one.
    exists_as_folder = is_on_disk_as_folder(path) and format_by_suffix(path) is None
    if given.endswith(os.sep) or not path.suffix or exists_as_folder:
        chosen = chosen or SUFFIXES[".safetensors"]
        _check_folder(path, chosen)
        return Output(path, chosen, chosen, has_shards=True)

    chosen = chosen or format_by_suffix(path)
    if chosen is None:
        raise UsageError(
            f"The suffix of {path} names no format ({', '.join(SUFFIXES)}). Choose one with "
            "--format, or end the name with a slash for a folder of shards."
        )
    if sharding:
        raise UsageError(
            f"{sharding} is for folders, and {path} is one file. For shards, write to "
            f"{str(path).removesuffix(path.suffix)}/ with --format {chosen.name}."
        )
    return Output(path, chosen, chosen)


def is_on_disk_as_folder(path: Location) -> bool:
    return isinstance(path, Path) and os.path.isdir(path)


def _check_folder(path: Location, format: Format) -> None:
    """Refuse a folder that is itself a checkpoint, unless the output replaces that whole."""
    with explaining(f"write {path}"):
        found = folder_format(path) if path.is_dir() else None
        if found and not (found is format and found.writer and found.writer.older(path)):
            raise Error(
                f"{path} holds a checkpoint ({found.name}) that the output would mix with, and "
                "not replace. Choose another output.",
                kind="exists",
            )

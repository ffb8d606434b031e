"""The files of an output: one file, a folder of shards with what goes beside them, or a tree."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from streamvit.checkpoint import folders
from streamvit.checkpoint.source import Source
from streamvit.dialects.config import Config
from streamvit.dialects.fit import Fit
from streamvit.engine.plan import Plan
from streamvit.engine.publish import Older
from streamvit.errors import Error, explaining, listing
from streamvit.formats import FileFormat, Files, FolderFormat, FolderWriter, Format
from streamvit.formats.registry import FILE_FORMATS, SUFFIXES, folder_format, format_by_suffix
from streamvit.jobs.options import OutputOptions, parse_path
from streamvit.ledger import Ledger
from streamvit.models.pipeline import partition
from streamvit.tensor import Tensor

_DEFAULT_SHARD_SIZE = 5 * 10**9
_DEVICE_MAP = "device_map.json"


@dataclass(frozen=True)
class Output:
    """Where the tensors go, and in what form."""

    path: Path
    format: Format
    writer: FileFormat | FolderWriter
    has_shards: bool = False

    def path_of(self, name: str) -> Path:
        is_folder = self.has_shards or isinstance(self.writer, FolderWriter)
        return self.path / name if is_folder else self.path


@dataclass(frozen=True)
class OutputFiles:
    beside: Files  # Those that hold no weights.
    weights: Files
    older: Older | None  # None for one file.
    wrapper: str = ""  # The key that the weights are under.


def choose_output(given: str | os.PathLike[str], options: OutputOptions) -> Output:
    path, chosen = parse_path("output", given), options.format
    if options.pipeline and options.max_shard_size:
        raise Error("--pipeline makes one shard for each stage. Leave --max-shard-size out.")
    sharding = "--pipeline" if options.pipeline else options.max_shard_size and "--max-shard-size"
    if isinstance(chosen, FolderFormat):
        if sharding or chosen.writer is None:
            raise Error(f"{chosen.name} has no shards. Leave {sharding} out.")
        _check_folder(path, chosen)
        return Output(path, chosen, chosen.writer)

    # Path drops a trailing slash, so a folder that exists must count without one.
    exists_as_folder = os.path.isdir(path) and format_by_suffix(path) is None
    if os.fspath(given).endswith(os.sep) or not path.suffix or exists_as_folder:
        chosen = chosen or SUFFIXES[".safetensors"]
        _check_folder(path, chosen)
        return Output(path, chosen, chosen, has_shards=True)

    chosen = chosen or format_by_suffix(path)
    if chosen is None:
        raise Error(
            f"The suffix of {path} names no format ({', '.join(SUFFIXES)}). Choose one with "
            "--format, or end the name with a slash for a folder of shards."
        )
    if sharding:
        raise Error(
            f"{sharding} is for folders, and {path} is one file. For shards, write to "
            f"{path.with_suffix('')}/ with --format {chosen.name}."
        )
    return Output(path, chosen, chosen)


def _check_folder(path: Path, format: Format) -> None:
    """A checkpoint that is a whole folder can be replaced, but cannot share it."""
    with explaining(f"write {path}"):
        found = folder_format(path) if path.is_dir() else None
        if found and not (found is format and found.writer and found.writer.older(path)):
            raise Error(
                f"{path} holds a checkpoint ({found.name}) that the output would mix with, and "
                "not replace. Choose another output."
            )


def config_files(
    config: Config | None, source: Source, options: OutputOptions, ledger: Ledger
) -> Files:
    """config.json, and the source's side files, which come along only with it."""
    if not config:
        return {}
    copies = folders.side_files(source.folder) if source.folder else {}
    if options.image_size and (stale := [name for name in copies if "processor" in name]):
        ledger.note(f"The source's image size is still in {listing(stale)}. Change it there.")
    return {"config.json": folders.json_file(config), **copies}


def lay_out(
    tensors: Sequence[Tensor],
    beside: Files,
    output: Output,
    fit: Fit | None,
    options: OutputOptions,
    ledger: Ledger,
) -> OutputFiles:
    writer, name = output.writer, output.path.name
    for tensor in tensors:
        if tensor.dtype not in writer.dtypes:
            able = [format.name for format in FILE_FORMATS if tensor.dtype in format.dtypes]
            raise Error(
                f"{tensor.name!r} is {tensor.dtype}, which the {output.format.name} format cannot "
                f"hold. These can: {', '.join(able)}."
            )
    if isinstance(writer, FolderWriter):
        return OutputFiles({}, writer.lay_out(tensors), writer.older)

    if (target := options.target) and (wrapper := target.wrapper):
        if writer.lay_out_under and not output.has_shards:
            return OutputFiles({}, {name: writer.lay_out_under(wrapper, tensors)}, None, wrapper)
        ledger.note(
            f"The loader of {target.name} takes one torch file, with the weights under "
            f"{wrapper!r}. For that, name the output .pth."
        )
    if not output.has_shards:
        return OutputFiles({}, {name: writer.lay_out(tensors)}, None)

    if options.pipeline and fit:
        division = partition(tensors, fit.model, fit.block_of, options.pipeline)
        shards = division.stages
        beside = {**beside, _DEVICE_MAP: folders.json_file(division.device_map())}
        ledger.note(f"The stages have {', '.join(map(str, division.blocks))} blocks.")
    else:
        shards = folders.shards_by_size(tensors, options.max_shard_size or _DEFAULT_SHARD_SIZE)
    # A device map of other shards would be wrong for these.
    older = partial(_older, writer, sorted({*beside, _DEVICE_MAP}))
    return OutputFiles(beside, folders.lay_out_shards(writer, shards), older)


def _older(format: FileFormat, beside: Sequence[str], folder: Path) -> list[Path]:
    paths = (folder / name for name in beside)
    others = [path for path in paths if path.is_file() or path.is_symlink()]
    return [*folders.older_shards(format, folder), *others]


def advise(output: Output, older: Older | None, plan: Plan, ledger: Ledger) -> None:
    """On the files themselves, and on what else lies in their folder."""
    if isinstance(output.format, FileFormat):
        ledger.note(*output.format.advise(max(file.size for file in plan)))
    if older and output.path.is_dir():
        # A dry run still finds those that would be replaced.
        known = {*(file.name for file in plan), *(path.name for path in older(output.path))}
        if others := folders.other_weights(output.path, known):
            ledger.note(f"{output.path} also holds {listing(others)}, which a loader may prefer.")

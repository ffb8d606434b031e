"""The files of an output: one file, a folder of shards with what goes beside them, or a tree."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from streamvit.checkpoint.older import ADAPTER_CONFIG, is_adapter, older_checkpoint
from streamvit.checkpoint.shards import json_file, lay_out_shards, shards_by_size
from streamvit.checkpoint.side_files import SideFiles
from streamvit.dialects.fit import Fit
from streamvit.engine.destination import Destination, Older
from streamvit.engine.disk.publish import DiskDestination
from streamvit.errors import Error, UsageError, explaining
from streamvit.formats import FileFormat, Files, FolderFormat, FolderWriter, Format, gguf
from streamvit.formats.registry import FILE_FORMATS, SUFFIXES, folder_format, format_by_suffix
from streamvit.io.remote.paths import Location, RemotePath
from streamvit.jobs.guard import DataGuard
from streamvit.jobs.inputs import Inputs
from streamvit.jobs.options import OutputOptions
from streamvit.jobs.values import parse_output
from streamvit.ledger import Ledger
from streamvit.models import pipeline
from streamvit.tensor import Tensor

DEFAULT_SHARD_SIZE = 5 * 10**9
DEVICE_MAP = "device_map.json"

# For the libraries that load one file and no shards: its name, by its stem and its format.
_IN_TORCH = {
    "model": "pytorch_model.bin",
    "open_clip_model": "open_clip_pytorch_model.bin",
    "adapter_model": "adapter_model.bin",
    "consolidated": "consolidated.00.pth",
}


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
        self, older: Older | None, overwrite: bool, parts: Sequence[Path]
    ) -> Destination:
        """`parts` are the local files of the source."""
        guard = DataGuard(self.home, self.is_folder, parts, self.inputs)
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


def choose_output(given: str | os.PathLike[str], options: OutputOptions) -> Output:
    path, chosen = parse_output(given), options.format
    if options.pipeline and options.max_shard_size:
        raise UsageError("--pipeline makes one shard for each stage. Leave --max-shard-size out.")
    if (chosen or format_by_suffix(path)) is gguf.FORMAT or options.is_for("gguf"):
        return _gguf(given, path, options)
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
    exists_as_folder = _is_on_disk_as_folder(path) and format_by_suffix(path) is None
    if os.fspath(given).endswith(os.sep) or not path.suffix or exists_as_folder:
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


def _gguf(given: str | os.PathLike[str], path: Location, options: OutputOptions) -> Output:
    """llama.cpp loads its own names alone, and from its own format."""
    is_file = not (os.fspath(given).endswith(os.sep) or _is_on_disk_as_folder(path))
    if not (is_file and (options.format or format_by_suffix(path)) is gguf.FORMAT):
        raise UsageError(f"A GGUF is one file, and {path} is no such. Name the output NAME.gguf.")
    if options.target and not options.is_for("gguf"):
        raise UsageError(f"A GGUF has llama.cpp's names. Leave --target {options.target.name} out.")
    if options.pipeline:
        raise UsageError("A GGUF has no stages. Leave --pipeline out, or use --max-shard-size.")
    return Output(path, gguf.FORMAT, gguf.FORMAT)


def _is_on_disk_as_folder(path: Location) -> bool:
    return isinstance(path, Path) and os.path.isdir(path)


def _check_folder(path: Location, format: Format) -> None:
    """A checkpoint that is a whole folder can be replaced, but cannot share it."""
    with explaining(f"write {path}"):
        found = folder_format(path) if path.is_dir() else None
        if found and not (found is format and found.writer and found.writer.older(path)):
            raise Error(
                f"{path} holds a checkpoint ({found.name}) that the output would mix with, and "
                "not replace. Choose another output.",
                kind="exists",
            )


def lay_out(
    tensors: Sequence[Tensor],
    beside: Files,
    weights_stem: str | None,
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

    if options.pipeline:
        find_block, depth = (
            (fit.block_of, pipeline.depth_of(fit.model))
            if fit
            else pipeline.numbered_blocks(tensors)
        )
        division = pipeline.partition(tensors, find_block, depth, options.pipeline)
        shards = division.stages
        beside = {**beside, DEVICE_MAP: json_file(division.device_map())}
        ledger.note(f"The stages have {', '.join(map(str, division.blocks))} blocks.")
    elif weights_stem and not options.max_shard_size:
        shards = [tensors]
    else:
        shards = shards_by_size(tensors, options.max_shard_size or DEFAULT_SHARD_SIZE)

    weights = lay_out_shards(writer, shards)
    if weights_stem and len(shards) == 1 and writer.name in ("safetensors", "torch"):
        name = _IN_TORCH[weights_stem] if writer.name == "torch" else f"{weights_stem}.safetensors"
        weights = {name: next(iter(weights.values()))}
    elif weights_stem:
        ledger.warn(
            "The library of this config loads its weights from one safetensors or torch file, so "
            "not from this folder. For that, leave --format, --max-shard-size and --pipeline out."
        )
    # A device map of other shards would be wrong for these.
    written = {Path(name).parts[0] for name in (*beside, *weights, DEVICE_MAP)}
    return OutputFiles(beside, weights, partial(_older, writer, sorted(written)))


def _older(format: FileFormat, written: Sequence[str], folder: Location) -> list[Location]:
    paths = (folder / name for name in written)
    # A folder is replaced only as a module of the older checkpoint.
    others = [path for path in paths if path.is_file() or os.path.islink(str(path))]
    # An adapter does not take the place of a model.
    is_an_adapter = any(is_adapter(name) and name != ADAPTER_CONFIG for name in written)
    older = [] if is_an_adapter else older_checkpoint(format, folder)
    return list(dict.fromkeys([*older, *others]))

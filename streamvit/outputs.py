"""The files of an output: one file, a folder of shards with what goes beside them, or a tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from streamvit.dialects.configs import Config
from streamvit.engine.output import Older
from streamvit.errors import Error, listing
from streamvit.formats import companions, shards
from streamvit.formats.base import FileFormat, Files, FolderWriter, Segment
from streamvit.formats.folders import other_weights
from streamvit.formats.registry import FILE_FORMATS
from streamvit.options import OutputOptions, TensorOptions
from streamvit.partition import partition
from streamvit.pipeline.building import Pipeline
from streamvit.remote.paths import Location

_DEVICE_MAP = "device_map.json"


@dataclass(frozen=True)
class Output:
    beside: Files  # The files that hold no weights.
    weights: Files
    older: Older | None  # None for one file.
    notes: Sequence[str] = ()
    wrapper: str = ""  # The key that the weights are under.


def lay_out(
    pipeline: Pipeline,
    options: TensorOptions,
    output: OutputOptions,
    config: Config | None,
    source_folder: Location | None,
) -> Output:
    writer, tensors = output.writer, pipeline.tensors
    for tensor in tensors:
        if tensor.dtype not in writer.dtypes:
            able = [format.name for format in FILE_FORMATS if tensor.dtype in format.dtypes]
            raise Error(
                f"{tensor.name!r} is {tensor.dtype}, which the {output.format.name} format cannot "
                f"hold. These can: {', '.join(able)}."
            )
    if isinstance(writer, FolderWriter):
        return Output({}, writer.lay_out(tensors), writer.older)
    if output.max_shard_size is not None:
        return _sharded(pipeline, options, output, writer, config, source_folder)

    wrapper = options.target and options.target.wrapper
    if wrapper and writer.lay_out_under:
        return Output(
            {}, {output.path.name: writer.lay_out_under(wrapper, tensors)}, None, (), wrapper
        )
    return Output({}, {output.path.name: writer.lay_out(tensors)}, None, [*_unwrapped(options)])


def _sharded(
    pipeline: Pipeline,
    options: TensorOptions,
    output: OutputOptions,
    format: FileFormat,
    config: Config | None,
    source_folder: Location | None,
) -> Output:
    beside: dict[str, Sequence[Segment]] = {}
    notes = [*_unwrapped(options)]
    if config:
        beside = {"config.json": shards.json_file(config)}
        beside |= companions.copies(source_folder) if source_folder else {}
        if options.image_size and (stale := [name for name in beside if "processor" in name]):
            notes.append(f"The source's image size is still in {listing(stale)}. Change it there.")

    translation = pipeline.translation
    if output.pipeline and translation:
        division = partition(pipeline.tensors, translation.model, translation.find, output.pipeline)
        groups = division.stages
        beside[_DEVICE_MAP] = shards.json_file(division.device_map())
        notes.append(f"The stages have {', '.join(map(str, division.blocks))} blocks.")
    else:
        groups = shards.by_size(pipeline.tensors, output.max_shard_size or 0)
    # A device map of other shards would be wrong for these.
    older = partial(_older, format, sorted({*beside, _DEVICE_MAP}))
    return Output(beside, shards.lay_out(format, groups), older, notes)


def _older(format: FileFormat, beside: Sequence[str], folder: Path) -> list[Path]:
    paths = (folder / name for name in beside)
    others = [path for path in paths if path.is_file() or path.is_symlink()]
    return [*shards.older(format, folder), *others]


def _unwrapped(options: TensorOptions) -> Iterator[str]:
    if options.target and options.target.wrapper:
        yield (
            f"The loader of {options.target.name} takes one torch file, with the weights under "
            f"{options.target.wrapper!r}. For that, name the output .pth."
        )


def advise(output: OutputOptions, older: Older | None, sizes: dict[str, int]) -> Iterator[str]:
    """`sizes` are those of the files written."""
    if isinstance(output.format, FileFormat):
        yield from output.format.advise(max(sizes.values()))
    if older and output.path.is_dir():
        replaced = [path.name for path in older(output.path)]  # A dry run still finds them.
        if others := other_weights(output.path, {*sizes, *replaced}):
            yield f"{output.path} also holds {listing(others)}, which a loader may prefer."

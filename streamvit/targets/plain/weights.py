"""The files that hold the weights: one, the shards of a size or of a pipeline, or a tree."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from streamvit.checkpoint.older import is_adapter, older_checkpoint
from streamvit.checkpoint.shards import json_file, lay_out_shards, shards_by_size
from streamvit.checkpoint.side_files import ADAPTER_CONFIG
from streamvit.dialects.fit import Fit
from streamvit.errors import Error
from streamvit.formats import FileFormat, Files, FolderWriter
from streamvit.formats.registry import FILE_FORMATS
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.models import pipeline
from streamvit.options import OutputOptions
from streamvit.output import Output, OutputFiles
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


def lay_out_weights(
    tensors: Sequence[Tensor],
    beside: Files,
    weights_stem: str | None,
    output: Output,
    fit: Fit | None,
    options: OutputOptions,
    ledger: Ledger,
) -> OutputFiles:
    """Divide the tensors among the output's files, and name those as their loader expects."""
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

"""The files for llama.cpp: the model, whole or in splits, and a tower's mmproj beside it."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streamvit.checkpoint import Checkpoint, side_files
from streamvit.checkpoint.gguf import settings
from streamvit.checkpoint.shards import shards_by_size
from streamvit.checkpoint.side_files import SideFiles
from streamvit.errors import UsageError
from streamvit.formats import Files, gguf
from streamvit.formats.gguf import Metadata
from streamvit.formats.registry import format_by_suffix
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.options.values import parse_output
from streamvit.output import Output, OutputFiles, is_on_disk_as_folder
from streamvit.targets.advice import advise
from streamvit.targets.beside import Beside, files_beside
from streamvit.targets.gguf import metadata
from streamvit.targets.gguf.tensors import is_of_tower
from streamvit.tensor import Tensor
from streamvit.tokenizer import conversation

RUNTIME = "llama.cpp"

_HELD_FILES = re.compile(r"chat_template\.json|modules\.json|\d+_(Pooling|Normalize)")
_MOST_SPLITS = 0xFFFF


def choose_output(given: str, options: Options) -> Output:
    """Refuse any output but one GGUF in llama.cpp's names, since it loads no other."""
    path = parse_output(given)
    is_file = not (given.endswith(os.sep) or is_on_disk_as_folder(path))
    if not (is_file and (options.format or format_by_suffix(path)) is gguf.FORMAT):
        raise UsageError(f"A GGUF is one file, and {path} is no such. Name the output NAME.gguf.")
    if options.target and options.target.runtime.lower() != RUNTIME:
        raise UsageError(f"A GGUF has llama.cpp's names. Leave --target {options.target.name} out.")
    if options.pipeline:
        raise UsageError("A GGUF has no stages. Leave --pipeline out, or use --max-shard-size.")
    return Output(path, gguf.FORMAT, gguf.FORMAT)


def lay_out(
    checkpoint: Checkpoint,
    tensors: Sequence[Tensor],
    output: Output,
    options: Options,
    ledger: Ledger,
) -> OutputFiles:
    """Lay out the language model's GGUF or its splits, and the mmproj of a tower."""
    fit, side, path = checkpoint.fit, checkpoint.side_files, output.path
    assert fit  # There is a target.
    advise(fit, options, ledger, configured=True)
    of_tower = list(filter(is_of_tower, tensors))
    of_text = [tensor for tensor in tensors if not is_of_tower(tensor)]

    files: Files = {}
    if of_tower:
        keys = metadata.of_tower(of_tower, fit, ledger)
        files = {f"mmproj-{path.name}": gguf.lay_out(of_tower, keys)}
    else:
        side = conversation.without_processor(side, ledger)
    keys = metadata.of_language(checkpoint.settings, of_text, side, fit, options, ledger)
    splits = (
        shards_by_size(of_text, options.max_shard_size) if options.max_shard_size else [of_text]
    )

    roles = {"config", "tokenizer", "generation", *(("images", "whole") if of_tower else ())}

    def is_held(name: str) -> bool:
        return side_files.role_of(name) in roles or bool(_HELD_FILES.fullmatch(name))

    none = Beside(roles=frozenset(), reason="a GGUF has no place for it", is_embedded=is_held)
    files_beside(none, replace(checkpoint, side_files=side), ledger)
    as_loaded = SideFiles(metadata=keys, embedded=settings(keys, of_text))
    weights, scope = {**files, **_in_splits(path, splits, keys)}, fit.model.family.stack
    older = partial(_older, path)
    return OutputFiles({}, weights, older, as_loaded=as_loaded, scope=scope, companions=[*files])


def _in_splits(path: Location, splits: Sequence[Sequence[Tensor]], keys: Metadata) -> Files:
    """Name the files as llama.cpp does. The first is the one to open, so it is written last."""
    if len(splits) == 1:
        return {path.name: gguf.lay_out(splits[0], keys)}
    if len(splits) > _MOST_SPLITS:
        raise UsageError(f"A GGUF has {_MOST_SPLITS:,} splits at most. Raise --max-shard-size.")
    counts: Metadata = {
        "split.count": np.uint16(len(splits)),
        "split.tensors.count": np.int32(sum(map(len, splits))),
    }
    return {
        f"{path.stem}-{number + 1:05}-of-{len(splits):05}.gguf": gguf.lay_out(
            split, {**({} if number else keys), "split.no": np.uint16(number), **counts}
        )
        for number, split in reversed([*enumerate(splits)])
    }


def _older(path: Location, folder: Location) -> list[Location]:
    """List an older output's files: an mmproj or a split that stayed would be loaded too."""
    split = re.compile(rf"{re.escape(path.stem)}-\d{{5}}-of-\d{{5}}\.gguf")
    named = (path.name, f"mmproj-{path.name}")
    found = (each for each in folder.iterdir() if each.name in named or split.fullmatch(each.name))
    return sorted(found, key=lambda each: (each.name == named[1], each.name))

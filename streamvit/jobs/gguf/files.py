"""The files for llama.cpp: the model, whole or in splits, and a tower's mmproj beside it."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from streamvit.checkpoint import side_files
from streamvit.checkpoint.gguf import settings
from streamvit.checkpoint.shards import shards_by_size
from streamvit.checkpoint.side_files import SideFiles
from streamvit.checkpoint.source import Source
from streamvit.dialects.fit import Fit
from streamvit.errors import UsageError
from streamvit.formats import Files, gguf
from streamvit.formats.gguf import Metadata
from streamvit.io.remote.paths import Location
from streamvit.jobs import conversation
from streamvit.jobs.describe import advise
from streamvit.jobs.gguf import metadata
from streamvit.jobs.gguf.tensors import is_of_tower
from streamvit.jobs.options import Options
from streamvit.jobs.output import OutputFiles
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor

_HELD_FILES = re.compile(r"chat_template\.json|modules\.json|\d+_(Pooling|Normalize)")
_MOST_SPLITS = 0xFFFF


def lay_out(
    tensors: Sequence[Tensor],
    source: Source,
    fit: Fit,
    path: Location,
    options: Options,
    ledger: Ledger,
) -> OutputFiles:
    side = source.side_files
    advise(fit, options, ledger, configured=True)
    of_tower = list(filter(is_of_tower, tensors))
    of_text = [tensor for tensor in tensors if not is_of_tower(tensor)]

    files: Files = {}
    if of_tower:
        keys = metadata.of_tower(of_tower, fit, ledger)
        files = {f"mmproj-{path.name}": gguf.lay_out(of_tower, keys)}
    else:
        side = conversation.without_processor(side, ledger)
    keys = metadata.of_language(of_text, side, fit, options, ledger)
    splits = (
        shards_by_size(of_text, options.max_shard_size) if options.max_shard_size else [of_text]
    )

    held = {"config", "tokenizer", "generation", *(("images", "whole") if of_tower else ())}
    ledger.side_files.update(side.outdated)
    read = {path.name for path in source.files}
    for name in (each for each in side.entries if each not in read):
        is_held = side_files.role_of(name) in held or _HELD_FILES.fullmatch(name)
        ledger.side_files[name] = "rewritten" if is_held else "a GGUF has no place for it"
    files = {**files, **_in_splits(path, splits, keys)}
    as_loaded = SideFiles(metadata=keys, embedded=settings(keys, of_text))
    return OutputFiles({}, files, partial(_older, path), as_loaded=as_loaded)


def _in_splits(path: Location, splits: Sequence[Sequence[Tensor]], keys: Metadata) -> Files:
    """The first is the one to open, so it is written last."""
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
    """An mmproj or a split that stayed would be loaded with the new model."""
    split = re.compile(rf"{re.escape(path.stem)}-\d{{5}}-of-\d{{5}}\.gguf")
    named = (path.name, f"mmproj-{path.name}")
    found = (each for each in folder.iterdir() if each.name in named or split.fullmatch(each.name))
    return sorted(found, key=lambda each: (each.name == named[1], each.name))

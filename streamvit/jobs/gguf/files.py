"""The files for llama.cpp: the model, whole or in splits, and a tower's mmproj beside it."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from streamvit.checkpoint import side_files, vocabulary
from streamvit.checkpoint.shards import shards_by_size
from streamvit.checkpoint.source import Source
from streamvit.dialects.configs.gguf import ARCHITECTURE, Keys, language, rotary, tower
from streamvit.dialects.fit import Fit
from streamvit.errors import UsageError
from streamvit.formats import Files, gguf
from streamvit.formats.gguf import Items, Metadata
from streamvit.io.remote.paths import Location
from streamvit.jobs.describe import advise
from streamvit.jobs.gguf.mixes import MIXES
from streamvit.jobs.gguf.tensors import is_of_tower
from streamvit.jobs.options import Options
from streamvit.jobs.output import OutputFiles
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType, commonest_float

_FILE_TYPES = {DType.FLOAT32: 0, DType.FLOAT16: 1, DType.BFLOAT16: 32}
_QUANTISATION_VERSION = 2
_MOST_SPLITS = 0xFFFF


def lay_out(
    tensors: Sequence[Tensor],
    source: Source,
    fit: Fit,
    path: Location,
    options: Options,
    ledger: Ledger,
) -> OutputFiles:
    model, side, scope = fit.model, source.side_files, fit.model.family.stack
    advise(fit, options, ledger, configured=True)
    of_tower = list(filter(is_of_tower, tensors))
    of_text = [tensor for tensor in tensors if not is_of_tower(tensor)]

    files = {}
    if of_tower:
        keys = tower.keys_of(model, fit.table, fit.source.documents, ledger)
        files[f"mmproj-{path.name}"] = gguf.lay_out(of_tower, _metadata(keys, of_tower, None))
    keys = language.keys_of(model, fit.table)
    if side.metadata.get(ARCHITECTURE) == "qwen2vl" != keys[ARCHITECTURE]:
        ledger.warn(
            "The output is a qwen2, where the source is a qwen2vl, so it is right for text alone. "
            "To use it with an mmproj, convert the model's folder of transformers."
        )
    words = vocabulary.for_gguf(side, model.facts[f"{scope}vocabulary"], ledger)
    metadata = {**_metadata(keys, of_text, options.quantize), **words}
    splits = (
        shards_by_size(of_text, options.max_shard_size) if options.max_shard_size else [of_text]
    )

    held = {"config", "tokenizer", "generation", *(("images", "whole") if of_tower else ())}
    ledger.side_files.update(side.outdated)
    read = {path.name for path in source.files}
    for name in (each for each in side.entries if each not in read):
        is_held = side_files.role_of(name) in held or name == "chat_template.json"
        ledger.side_files[name] = "rewritten" if is_held else "a GGUF has no place for it"
    return OutputFiles({}, files | {**_in_splits(path, splits, metadata)}, partial(_older, path))


def _metadata(keys: Keys, tensors: Sequence[Tensor], mix: str | None) -> Metadata:
    floats = commonest_float(tensor.dtype for tensor in tensors if len(tensor.shape) > 1)
    metadata = {key: _typed(value) for key, value in keys.items() if key not in rotary.TENSORS}
    metadata.setdefault("general.type", "model")
    return metadata | {
        "general.file_type": MIXES[mix].file_type if mix else _FILE_TYPES[floats],
        "general.quantization_version": _QUANTISATION_VERSION,
    }


def _typed(value: gguf.Value | list[float]) -> gguf.Value:
    if isinstance(value, list):
        return Items.of_numbers(np.array(value, "i4" if isinstance(value[0], int) else "f4"))
    return value


def _in_splits(path: Location, splits: Sequence[Sequence[Tensor]], metadata: Metadata) -> Files:
    """The first is the one to open, so it is written last."""
    if len(splits) == 1:
        return {path.name: gguf.lay_out(splits[0], metadata)}
    if len(splits) > _MOST_SPLITS:
        raise UsageError(f"A GGUF has {_MOST_SPLITS:,} splits at most. Raise --max-shard-size.")
    counts: Metadata = {
        "split.count": np.uint16(len(splits)),
        "split.tensors.count": np.int32(sum(map(len, splits))),
    }
    return {
        f"{path.stem}-{number + 1:05}-of-{len(splits):05}.gguf": gguf.lay_out(
            split, {**({} if number else metadata), "split.no": np.uint16(number), **counts}
        )
        for number, split in reversed([*enumerate(splits)])
    }


def _older(path: Location, folder: Location) -> list[Location]:
    """An mmproj or a split that stayed would be loaded with the new model."""
    split = re.compile(rf"{re.escape(path.stem)}-\d{{5}}-of-\d{{5}}\.gguf")
    named = (path.name, f"mmproj-{path.name}")
    found = (each for each in folder.iterdir() if each.name in named or split.fullmatch(each.name))
    return sorted(found, key=lambda each: (each.name == named[1], each.name))

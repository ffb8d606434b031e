"""A folder of shards in any format, with an index in transformers' form."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from streamvit.formats.base import FileFormat, Files, FolderWriter
from streamvit.tensor import Tensor

INDEX_ENDING = ".index.json"


def sharding(format: FileFormat, max_shard_size: int) -> FolderWriter:
    lay_out = partial(_lay_out, format, max_shard_size)
    return FolderWriter(format.dtypes, lay_out, partial(_older, format))


def _lay_out(format: FileFormat, max_shard_size: int, tensors: Sequence[Tensor]) -> Files:
    """A tensor past the size gets a shard to itself."""
    shards: list[list[Tensor]] = []
    filled = 0
    for tensor in tensors:
        if not shards or filled + tensor.nbytes > max_shard_size:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.nbytes

    stem, suffix = format.shard_stem, format.suffixes[0]
    named = {
        f"{stem}-{number:05}-of-{len(shards):05}{suffix}": shard
        for number, shard in enumerate(shards, start=1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
        "weight_map": {tensor.name: name for name, shard in named.items() for tensor in shard},
    }
    files = {name: format.lay_out(shard) for name, shard in named.items()}
    return files | {stem + suffix + INDEX_ENDING: [f"{json.dumps(index, indent=2)}\n".encode()]}


def _older(format: FileFormat, folder: Path) -> list[Path]:
    stem, suffix, ending = map(re.escape, (format.shard_stem, format.suffixes[0], INDEX_ENDING))
    ours = re.compile(rf"{stem}(-\d+-of-\d+)?{suffix}({ending})?")
    found = [path for path in folder.iterdir() if ours.fullmatch(path.name) and not path.is_dir()]
    return sorted(found, key=lambda path: (not path.name.endswith(INDEX_ENDING), path))

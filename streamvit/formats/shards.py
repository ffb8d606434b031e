"""A folder of shards in any format, with an index in transformers' form."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from streamvit.formats.base import FileFormat, Files
from streamvit.tensor import Tensor

INDEX_ENDING = ".index.json"


def by_size(tensors: Sequence[Tensor], max_shard_size: int) -> list[list[Tensor]]:
    """A tensor past the size gets a shard to itself."""
    shards: list[list[Tensor]] = []
    filled = 0
    for tensor in tensors:
        if not shards or filled + tensor.nbytes > max_shard_size:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.nbytes
    return shards


def lay_out(format: FileFormat, shards: Sequence[Sequence[Tensor]]) -> Files:
    stem, suffix = format.shard_stem, format.suffixes[0]
    named = {
        f"{stem}-{number:05}-of-{len(shards):05}{suffix}": shard
        for number, shard in enumerate(shards, start=1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for shard in shards for tensor in shard)},
        "weight_map": {tensor.name: name for name, shard in named.items() for tensor in shard},
    }
    files = {name: format.lay_out(shard) for name, shard in named.items()}
    return files | {stem + suffix + INDEX_ENDING: json_file(index)}


def json_file(content: object) -> list[bytes]:
    return [f"{json.dumps(content, indent=2)}\n".encode()]


def older(format: FileFormat, folder: Path) -> list[Path]:
    stem, suffix, ending = map(re.escape, (format.shard_stem, format.suffixes[0], INDEX_ENDING))
    ours = re.compile(rf"{stem}(-\d+-of-\d+)?{suffix}({ending})?")
    found = [path for path in folder.iterdir() if ours.fullmatch(path.name) and not path.is_dir()]
    return sorted(found, key=lambda path: (not path.name.endswith(INDEX_ENDING), path))

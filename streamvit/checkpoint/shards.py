"""The weights of a model folder as an output: its shards, and their index."""

import json
from collections.abc import Sequence

from streamvit.formats import INDEX_ENDING, FileFormat, Files
from streamvit.tensor import Tensor


def shards_by_size(tensors: Sequence[Tensor], max_shard_size: int) -> list[list[Tensor]]:
    """Group tensors into shards, in order. One that is past the size gets a shard to itself."""
    shards: list[list[Tensor]] = []
    filled = 0
    for tensor in tensors:
        if not shards or filled + tensor.nbytes > max_shard_size:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.nbytes
    return shards


def lay_out_shards(format: FileFormat, shards: Sequence[Sequence[Tensor]]) -> Files:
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

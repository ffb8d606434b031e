"""A model folder as an output: its shards and their index, and the older checkpoint it replaces."""

import json
import re
from collections.abc import Sequence

from streamvit.checkpoint import side_files
from streamvit.checkpoint.folders import STEMS
from streamvit.formats import INDEX_ENDING, FileFormat, Files
from streamvit.io.remote.paths import Location
from streamvit.tensor import Tensor


def shards_by_size(tensors: Sequence[Tensor], max_shard_size: int) -> list[list[Tensor]]:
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


def older_checkpoint(format: FileFormat, folder: Location) -> list[Location]:
    """Its weights in this format, the index first, and then the side files that go with them."""
    paths: list[Location] = list(folder.iterdir())
    paths.sort(key=lambda path: (not path.name.endswith(INDEX_ENDING), path.name))
    suffix, ending = re.escape(format.suffixes[0]), re.escape(INDEX_ENDING)
    # Beside the first that it has, any other is a model of its own, such as an adapter.
    for stem in (format.shard_stem, *STEMS):
        ours = re.compile(rf"{stem}(-\d+-of-\d+)?{suffix}({ending})?")
        if weights := [path for path in paths if ours.fullmatch(path.name) and not path.is_dir()]:
            return [*weights, *side_files.belonging_to(stem, folder, paths)]
    return []

"""A folder of shards in any format, with an index in transformers' form."""

import json
import re
from collections.abc import Sequence

from streamvit.formats.base import Format, Segment
from streamvit.tensor import Tensor

INDEX_ENDING = ".index.json"


def lay_out_folder(
    format: Format, tensors: Sequence[Tensor], max_shard_size: int
) -> dict[str, Sequence[Segment]]:
    """Each file by name, the index last. A tensor past the size gets a shard to itself."""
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


def checkpoint_names(format: Format) -> re.Pattern[str]:
    """The files that make up an older checkpoint of this format, in a folder that it shares."""
    stem, suffix, ending = map(re.escape, (format.shard_stem, format.suffixes[0], INDEX_ENDING))
    return re.compile(rf"{stem}(-\d+-of-\d+)?{suffix}({ending})?")

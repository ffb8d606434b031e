"""A GGUF as a source: all of its splits, and the metadata that takes the place of side files."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamvit.checkpoint import folders
from streamvit.errors import DamagedError, UsageError
from streamvit.formats import Entry, gguf
from streamvit.formats.common import headers
from streamvit.io.files import File
from streamvit.io.remote.paths import Location
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType, commonest_float

_LONGEST_ROPE = 4096


def read_splits(
    path: Location, *, alone: bool
) -> tuple[list[Entry], list[Location], gguf.Metadata]:
    """Read the entries, paths and metadata of all splits from any one, or of that `alone`."""
    header = gguf.read_header(File.at(path))
    count = _plain(header.metadata.get("split.count", 1))
    if alone or count in (0, 1):
        return list(header.entries), [path], header.metadata
    numbered = folders.NUMBERED.fullmatch(path.name)
    if not numbered or int(numbered[3]) != count:
        raise UsageError(
            f"{path} is one split of {count!r:.20}, and its name does not say so. Name them all as "
            "llama.cpp does, as NAME-00001-of-00003.gguf."
        )
    stem, _, last, suffix = numbered.groups()
    names = (f"{stem}-{number:05}-of-{last}{suffix}" for number in range(1, int(last) + 1))
    paths = folders.present(path.parent, names, f"of the GGUF {path}")
    metadata: gguf.Metadata = {}
    total = header.metadata.get("split.tensors.count")

    def found() -> Iterator[Entry]:
        nonlocal metadata
        for number, each in enumerate(paths):
            split = header if each == path else gguf.read_header(File.at(each))
            stated = split.metadata.get("split.no"), split.metadata.get("split.tensors.count")
            if stated != (number, total):
                raise DamagedError(
                    f"{each} is no split of {path}. Check that they belong together."
                )
            metadata = metadata or split.metadata
            yield from split.entries

    entries = list(headers.bounded(path, found()))
    if len(entries) != total:
        raise DamagedError(
            f"The splits of {path} lack some tensors. Check that they belong together."
        )
    return entries, paths, metadata


def settings(metadata: gguf.Metadata, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """Make the metadata plain data, without its arrays and with what the tensors show."""
    keys = (key for key in metadata if not key.startswith(("model_type", "rope_")))
    plain = {key: _plain(metadata[key]) for key in keys}
    ropes = {
        tensor.name: tensor.numpy().tolist()
        for tensor in tensors
        if tensor.name.startswith("rope_") and tensor.dtype is DType.FLOAT32
        if len(tensor.shape) == 1 and tensor.shape[0] <= _LONGEST_ROPE
    }
    names = {tensor.name for tensor in tensors}
    biases = [f"blk.0.attn_{each}.bias" in names for each in ("q", "output")]
    shown = {"tied": "output.weight" not in names, "only_qkv_biases": biases == [True, False]}
    # Vectors are always float32, and so is what --dequantize makes beside them.
    is_quantized = any(tensor.blocks for tensor in tensors)
    matrices = (each.dtype for each in tensors if len(each.shape) > 1 and not is_quantized)
    return plain | ropes | shown | {"matrix_dtype": commonest_float(matrices).value}


def _plain(value: gguf.Value) -> object:
    if isinstance(value, gguf.Items):
        return "an array"
    return value.item() if isinstance(value, np.generic) else value

"""Have tensorstore decode a zarr chunk whole, for the codecs that cannot be streamed."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import Any, BinaryIO

import numpy as np

from streamvit.formats.common import headers
from streamvit.io.compression import Encoded
from streamvit.io.files import Seekable
from streamvit.io.workspace import bytes_of
from streamvit.sizes import KIB, MIB, show_size
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import DType

_PIECE = 128 * KIB
_TENSORSTORE_AT_WORK = 16 * MIB


def decoded_whole(
    name: str, dtype: DType, shape: Shape, metadata: Mapping[str, Any], value: Seekable
) -> Array:
    """Make an array that tensorstore decodes. `metadata` is that of an array of this one chunk."""
    try:
        _open(metadata)
    except (ValueError, OverflowError, RuntimeError) as error:
        raise value.file.damaged(f"the codecs of {name!r} are not valid ({brief(error)})") from None
    size = prod(shape) * dtype.size
    # The codec's output, tensorstore's chunk and the array that it returns may all stand at once.
    memory = value.size + 3 * size + _TENSORSTORE_AT_WORK
    data = Encoded(value, partial(_decode, metadata, size), memory, name, size)
    return headers.dense(name, dtype, shape, data)


def _open(metadata: Mapping[str, Any]) -> Any:
    import tensorstore

    driver = "zarr3" if metadata["zarr_format"] == 3 else "zarr"
    spec = {"driver": driver, "kvstore": "memory://", "metadata": dict(metadata)}
    return tensorstore.open(spec, create=True).result()


def _decode(metadata: Mapping[str, Any], size: int, stream: BinaryIO) -> Iterator[bytes]:
    try:
        np.empty(size, np.uint8)  # Where tensorstore cannot have this, it ends the process.
    except MemoryError:
        raise ValueError(f"there is no memory for its chunk of {show_size(size)}") from None
    try:
        array = _open(metadata)
        array.kvstore[".".join("0" * array.rank) or "0"] = stream.read()
        decoded = bytes_of(array.read(order="C").result())
    except ValueError as error:
        raise ValueError(brief(error)) from None
    del array
    for start in range(0, len(decoded), _PIECE):
        yield bytes(decoded[start : start + _PIECE])


def brief(error: Exception) -> str:
    """Shorten tensorstore's message by the source locations and the spec that follow it."""
    return str(error).partition(" [")[0]

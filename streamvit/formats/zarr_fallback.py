"""Chunks whose codecs cannot be streamed, such as blosc. tensorstore decodes each whole."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import Any, BinaryIO

from streamvit.deferred import np
from streamvit.dtypes import DType
from streamvit.formats import headers
from streamvit.formats.stores import brief
from streamvit.lazy.arrays import Array
from streamvit.lazy.boxes import Shape
from streamvit.lazy.encoded import Encoded
from streamvit.lazy.storage import Seekable
from streamvit.lazy.workspace import bytes_of
from streamvit.sizes import KIB, MIB, show_size

_PIECE = 128 * KIB
_TENSORSTORE_AT_WORK = 16 * MIB


def decoded_whole(
    name: str, dtype: DType, shape: Shape, metadata: Mapping[str, Any], value: Seekable
) -> Array:
    """`metadata` is that of an array which has this one chunk."""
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

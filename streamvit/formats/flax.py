"""Flax's MessagePack: a tree of maps, whose arrays are extensions of [shape, dtype, data].

An array past 1 GiB is a map instead, with its shape and with flat chunks.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

from streamvit.errors import Error
from streamvit.formats import Data, Entry, FileFormat, Keys, Segment, Tree, build_tree
from streamvit.formats.common import headers, msgpack
from streamvit.io.extents import Extents
from streamvit.io.files import File, FileBytes
from streamvit.sizes import GIB
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import DType

_ARRAY, _SCALAR = 1, 3
_CHUNKED = "__msgpack_chunked_array__"
_CHUNK = 1 * GIB
_MAP_WITH_A_NAME = re.compile(rb"([\x81-\x8f]|\xde.{2}|\xdf.{4})[\xa0-\xbf\xd9-\xdb]", re.DOTALL)


def recognise(head: bytes) -> bool:
    return _MAP_WITH_A_NAME.match(head) is not None


def read(file: File) -> list[Entry]:
    data = FileBytes.whole(file)
    msgpack.check_counts(data)
    return headers.spelled_out(file, partial(_entries, file, (), msgpack.load(data)))


def _entries(file: File, keys: Keys, node: Any) -> Iterator[Entry]:
    is_array = isinstance(node, msgpack.Extension) and node.kind in (_ARRAY, _SCALAR)
    if is_array or (isinstance(node, dict) and _CHUNKED in node):
        yield Entry(keys, partial(_array_of, file, "/".join(keys), node))
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _entries(file, (*keys, str(key)), child)
    else:
        yield Entry(keys, None)


def _array_of(file: File, name: str, node: Any) -> Array:
    if isinstance(node, dict):
        shape = _numbered(file, name, node.get("shape"))
        chunks = [_unpack(file, name, chunk) for chunk in _numbered(file, name, node.get("chunks"))]
        if len({dtype for _, dtype, _ in chunks}) != 1:
            raise _invalid(file, name)
        dtype = chunks[0][1]
        data = FileBytes.in_pieces(file, Extents.of((it.offset, it.size) for *_, it in chunks))
    else:
        shape, dtype, data = _unpack(file, name, node)
    return headers.dense(name, dtype, shape, data)


def _unpack(file: File, name: str, node: Any) -> tuple[list[Any], DType, FileBytes]:
    match msgpack.load(node.data) if isinstance(node, msgpack.Extension) else None:
        case [list(shape), str(dtype), FileBytes() as data]:
            return shape, headers.numpy_dtype(file, name, dtype)[0], data
    raise _invalid(file, name)


def _numbered(file: File, name: str, node: Any) -> list[Any]:
    """Read a list, which Flax writes as a map from "0", "1" and so on."""
    if not (isinstance(node, dict) and all(str(index) in node for index in range(len(node)))):
        raise _invalid(file, name)
    return [node[str(index)] for index in range(len(node))]


def _invalid(file: File, name: str) -> Exception:
    return file.damaged(f"{name!r} is not a valid array")


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    for tensor in tensors:
        if _CHUNKED in tensor.name.split("/"):
            raise Error(
                f"Flax reserves the key {_CHUNKED!r}, which {tensor.name!r} has. "
                "Change it with --rename, or choose another format."
            )
    return list(_segments(build_tree(tensors)))


def _segments(node: Tree | Tensor) -> Iterator[Segment]:
    if isinstance(node, dict):
        yield msgpack.head("map", len(node))
        for key, child in node.items():
            yield msgpack.text(key)
            yield from _segments(child)
    elif node.nbytes <= _CHUNK:
        yield from _array(node, node.shape)
    else:
        yield msgpack.head("map", 3) + msgpack.text(_CHUNKED) + msgpack.TRUE
        yield msgpack.text("shape") + msgpack.head("map", len(node.shape))
        for axis, size in enumerate(node.shape):
            yield msgpack.text(str(axis)) + msgpack.count(size)
        starts = range(0, prod(node.shape), _CHUNK // node.dtype.size)
        yield msgpack.text("chunks") + msgpack.head("map", len(starts))
        for number, start in enumerate(starts):
            yield msgpack.text(str(number))
            yield from _array(node, (min(starts.step, starts.stop - start),))


def _array(tensor: Tensor, shape: Sequence[int]) -> Iterator[Segment]:
    """Lay out the tensor's next elements as an array of this shape."""
    size = prod(shape) * tensor.dtype.size
    sizes = msgpack.head("list", len(shape)) + b"".join(map(msgpack.count, shape))
    head = msgpack.head("list", 3) + sizes + msgpack.text(tensor.dtype)
    head += msgpack.head("binary", size)
    yield msgpack.head("extension", len(head) + size) + bytes([_ARRAY]) + head
    yield Data(tensor, size)


FORMAT = FileFormat(
    "flax", (".msgpack",), [*DType], recognise, read, lay_out, is_tree=True, shard_stem="flax_model"
)

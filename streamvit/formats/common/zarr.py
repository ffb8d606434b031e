"""A zarr array, of version 2 or 3, as a grid of lazy chunks.

tensorstore decodes a chunk whole, and Orbax by default makes each array one chunk. So the usual
codecs are streamed here, and only the others, such as blosc, are left to `zarr_fallback`.
"""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any

from streamvit.errors import Error
from streamvit.formats.common import headers
from streamvit.formats.common.zarr_fallback import decoded_whole
from streamvit.io import compression, documents, json_documents, limits
from streamvit.io.compression import Blob
from streamvit.io.files import File, HeldBytes, Seekable
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Strided
from streamvit.tensor.boxes import Shape
from streamvit.tensor.chunks import Chunk, assemble
from streamvit.tensor.dtypes import DType

# From a key to its value.
KeyValues = Callable[[str], Seekable | None]

METADATA_NAMES = (".zarray", "zarr.json")

_INDEX_ENTRY = struct.Struct("<2Q")
_ABSENT = (1 << 64) - 1
_CRC32C_POLYNOMIAL = 0x82F6_3B78
_FEW_CHUNKS = 5_000  # So many take too little to be worth counting beforehand.


@dataclass(frozen=True, slots=True)
class Listed:
    """An array that a checkpoint lists."""

    store: KeyValues
    name: str
    listed_by: File
    all_chunks_stored: bool
    count_stored: Callable[[str], int]  # The values that the store has under an array's name.


class Chunks:
    """Counts the chunks of a whole checkpoint. One that is absent costs the files no bytes."""

    def __init__(self, source: str) -> None:
        self.arrays: list[Listed] = []
        self.absent = limits.Tally(source, "chunks that are not stored", limits.MOST_ENTRIES)
        self._all = limits.Tally(source, "chunks", limits.MOST_CHUNKS_IN_ALL)

    def add(self, count: int) -> None:
        if self._all.count <= _FEW_CHUNKS < self._all.count + count:
            self._look_ahead()
        self._all.add(count)

    def _look_ahead(self) -> None:
        """Check the limits by the arrays' metadata alone, before the chunks take their memory."""
        total, absent = replace(self._all, count=0), replace(self.absent, count=0)
        for array in self.arrays:
            try:
                grid = _grid(array, self)
                count = prod(_counts(grid, grid.shape, grid.chunk))
            except Error:  # It is refused if it is wanted.
                continue
            total.add(count)
            if grid.zero_filled and count > 1:
                absent.add(max(count - array.count_stored(array.name), 0))


@dataclass(frozen=True)
class _Grid:
    """An array's chunks, or those within one of its shards."""

    file: File
    name: str
    dtype: DType
    zero_filled: bool  # May a chunk of zeros be absent?
    chunks: Chunks
    shape: Shape
    chunk: Shape
    find: Callable[[Shape], Seekable | None]
    # Given a chunk, and how much of it lies inside the array: one at an edge has the full size.
    decode: Callable[["_Grid", Seekable, Shape], Array]


def array_of(array: Listed, chunks: Chunks) -> Array:
    return _tiled(_grid(array, chunks))


def _grid(array: Listed, chunks: Chunks) -> _Grid:
    store, name = array.store, array.name
    value = next(filter(None, (store(f"{name}/{each}") for each in METADATA_NAMES)), None)
    if value is None:
        raise array.listed_by.damaged(f"the array {name!r} that it lists is missing")
    file = value.file
    metadata = json_documents.read_object(value)
    zero_filled = not array.all_chunks_stored and metadata.get("fill_value") in (None, 0)

    prefix: list[str]
    match metadata:
        case {"zarr_format": 2, "shape": list(shape), "chunks": list(chunk), "dtype": spelling}:
            decode = partial(_version_2_chunk, metadata)
            prefix, separator = [], metadata.get("dimension_separator", ".")
        case {
            "zarr_format": 3,
            "shape": list(shape),
            "data_type": spelling,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk)}},
            "chunk_key_encoding": {"name": "default" | "v2" as scheme} as encoding,
            "codecs": list(chain),
        }:
            decode = partial(_version_3_chunk, chain)
            prefix, separator = (["c"], "/") if scheme == "default" else ([], ".")
            match encoding:
                case {"configuration": {"separator": separator}}:
                    pass
        case _:
            raise file.damaged(f"the metadata of {name!r} is not a zarr array's")
    dtype, _ = headers.numpy_dtype(file, name, spelling)
    if separator not in (".", "/"):
        raise file.damaged(f"the chunks of {name!r} have a separator that is not valid")

    def find(position: Shape) -> Seekable | None:
        return store(f"{name}/{separator.join([*prefix, *map(str, position)]) or '0'}")

    return _Grid(file, name, dtype, zero_filled, chunks, tuple(shape), tuple(chunk), find, decode)


def _tiled(grid: _Grid) -> Array:
    shape, chunk = grid.shape, grid.chunk
    counts = _counts(grid, shape, chunk)
    if 0 in shape:
        return _zeros(grid, shape)
    grid.chunks.add(prod(counts))
    chunks = []
    for position in product(*map(range, counts)):
        box = tuple(
            range(index * step, min((index + 1) * step, size))
            for index, step, size in zip(position, chunk, shape, strict=True)
        )
        used = boxes.shape_of(box)
        if value := grid.find(position):
            array = grid.decode(grid, value, used).crop(boxes.whole(used))
        elif grid.zero_filled:
            grid.chunks.absent.add(1)
            array = _zeros(grid, used)
        else:
            raise grid.file.damaged(f"the chunk {list(position)} of {grid.name!r} is missing")
        chunks.append(Chunk(box, array))
    whole = assemble(boxes.whole(shape), chunks)
    assert whole is not None  # A regular grid always fits together.
    return whole


def _counts(grid: _Grid, shape: Shape, chunk: Shape) -> Shape:
    headers.check_shape(grid.file, grid.name, grid.dtype, shape)
    headers.check_shape(grid.file, grid.name, grid.dtype, chunk)
    if len(chunk) != len(shape) or 0 in chunk:
        raise grid.file.damaged(f"{grid.name!r} has chunks of an impossible shape")
    counts = boxes.grid_of(shape, chunk)
    limits.check_limit(grid.file, f"chunks in {grid.name!r}", prod(counts), limits.MOST_ENTRIES)
    return counts


def _zeros(grid: _Grid, shape: Shape) -> Array:
    zero = HeldBytes(grid.file, bytes(grid.dtype.size))
    return Strided(zero, grid.dtype, shape, (0,) * len(shape))


def _version_2_chunk(metadata: dict[str, Any], grid: _Grid, value: Seekable, used: Shape) -> Array:
    shape, big_endian = grid.chunk, metadata["dtype"].startswith(">")
    match metadata.get("compressor"), metadata.get("filters"), metadata.get("order"):
        case None, None | [], "C" | "F" as order:
            data: Blob = value
        case {"id": "zstd" | "gzip" | "zlib" as codec}, None | [], "C" | "F" as order:
            data = _decompressed(grid, codec, value)
        case _:
            alone = {**metadata, "shape": shape, "dimension_separator": "."}
            return decoded_whole(grid.name, grid.dtype, shape, alone, value)
    return headers.dense(
        grid.name, grid.dtype, shape, data, fortran_order=order == "F", big_endian=big_endian
    )


def _version_3_chunk(chain: Sequence[Any], grid: _Grid, value: Seekable, used: Shape) -> Array:
    shape = grid.chunk
    match chain:
        case [{"name": "bytes"} as layout]:
            data: Blob = value
        case [{"name": "bytes"} as layout, {"name": "zstd" | "gzip" as codec}]:
            data = _decompressed(grid, codec, value)
        case [
            {
                "name": "sharding_indexed",
                "configuration": {
                    "chunk_shape": list(inner),
                    "codecs": [{"name": "bytes"}, *_] as inner_chain,
                    "index_codecs": [
                        {"name": "bytes", "configuration": {"endian": "little"}},
                        {"name": "crc32c"},
                    ],
                } as sharding,
            }
        ] if sharding.get("index_location", "end") == "end":
            find = _shard_index(grid, _counts(grid, shape, tuple(inner)), value)
            decode = partial(_version_3_chunk, inner_chain)
            return _tiled(replace(grid, shape=used, chunk=tuple(inner), find=find, decode=decode))
        case _:
            alone = {
                "zarr_format": 3,
                "shape": shape,
                "data_type": grid.dtype,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
                "chunk_key_encoding": {"name": "v2"},
                "codecs": chain,
            }
            return decoded_whole(grid.name, grid.dtype, shape, alone, value)
    big_endian = layout.get("configuration") == {"endian": "big"}
    return headers.dense(grid.name, grid.dtype, shape, data, big_endian=big_endian)


def _shard_index(grid: _Grid, counts: Shape, shard: Seekable) -> Callable[[Shape], Seekable | None]:
    """Read where a shard's inner chunks lie. It ends with their offsets and sizes, and a CRC."""
    size = prod(counts) * _INDEX_ENTRY.size
    tail = documents.load(shard.section(shard.size - size - 4, size + 4))
    index = tail[:size]
    if crc32c(index) != int.from_bytes(tail[size:], "little"):
        raise shard.file.damaged(f"the checksum of the shard index of {grid.name!r} does not match")
    places = dict(zip(product(*map(range, counts)), _INDEX_ENTRY.iter_unpack(index), strict=True))
    # Or shards within shards could name the same bytes any number of times.
    if sum(length for offset, length in places.values() if offset != _ABSENT) > shard.size - size:
        raise shard.file.damaged(f"the shard index of {grid.name!r} lists more than it holds")
    return lambda at: None if places[at][0] == _ABSENT else shard.section(*places[at])


def _decompressed(grid: _Grid, codec: str, value: Seekable) -> Blob:
    size = prod(grid.chunk) * grid.dtype.size
    if codec == "zstd":
        return compression.zstd(value, grid.name, size)
    return compression.deflated(value, grid.name, size, compression.GZIP_OR_ZLIB)


def crc32c(data: bytes) -> int:
    """Compute a CRC-32C in plain Python, which is enough for the few bytes of a shard's index."""
    crc = 0xFFFF_FFFF
    for byte in data:
        crc = _crc32c_step((crc ^ byte) & 0xFF) ^ crc >> 8
    return crc ^ 0xFFFF_FFFF


@cache
def _crc32c_step(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ (_CRC32C_POLYNOMIAL if byte & 1 else 0)
    return byte


def plain_files(dtype: DType, shape: Shape) -> tuple[bytes, str]:
    """Make the .zarray of an array that is one uncompressed chunk, and that chunk's name."""
    metadata = {
        "zarr_format": 2,
        "shape": shape,
        "chunks": [max(size, 1) for size in shape],
        "dtype": headers.NUMPY_CODES.get(dtype, dtype.value),
        "order": "C",
        "compressor": None,
        "filters": None,
        "fill_value": None,
    }
    return json.dumps(metadata).encode(), ".".join("0" * len(shape)) or "0"

"""safetensors: a length, a JSON header of that length, then the data with no gaps."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from streamvit.errors import Error
from streamvit.formats import Data, Entry, FileFormat, Piece, Segment, Share
from streamvit.formats.common import headers
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import DType

_CODES = {
    DType.BOOL: "BOOL",
    DType.INT8: "I8",
    DType.INT16: "I16",
    DType.INT32: "I32",
    DType.INT64: "I64",
    DType.UINT8: "U8",
    DType.UINT16: "U16",
    DType.UINT32: "U32",
    DType.UINT64: "U64",
    DType.FLOAT16: "F16",
    DType.BFLOAT16: "BF16",
    DType.FLOAT32: "F32",
    DType.FLOAT64: "F64",
    DType.COMPLEX64: "C64",
    DType.FLOAT8_E4M3FN: "F8_E4M3",
    DType.FLOAT8_E4M3FNUZ: "F8_E4M3FNUZ",
    DType.FLOAT8_E5M2: "F8_E5M2",
    DType.FLOAT8_E5M2FNUZ: "F8_E5M2FNUZ",
    DType.FLOAT8_E8M0FNU: "F8_E8M0",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
# From torch.distributed.checkpoint: JSON, as a text in the metadata.
_CORNERS = "DCP_SHARDING_INFO"


def recognise(head: bytes) -> bool:
    return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{")


def read(file: File) -> Iterator[Entry]:
    return read_part(FileBytes.whole(file))


def read_part(whole: FileBytes) -> Iterator[Entry]:
    file = whole.file
    [length] = _LENGTH.unpack(documents.head(whole, _LENGTH.size))
    limits.check_limit(file, "bytes of header", length, limits.MOST_HEADER_BYTES)
    header = documents.parse_json(file, documents.load(whole.part(_LENGTH.size, length)))
    data = whole.after(_LENGTH.size + length)

    metadata = header.pop(_METADATA, None)
    limits.check_limit(file, "tensors", len(header), limits.MOST_ENTRIES)
    spans = sorted((_span(file, name, entry), name) for name, entry in header.items())
    # A file that is cut short should say how long all of it would be.
    data_size = data.part(0, max((end for (_, end), _ in spans), default=0)).size
    if data.size > data_size:
        raise file.damaged(f"{data.size - data_size:,} bytes follow its last tensor")

    text = metadata.get(_CORNERS) if isinstance(metadata, dict) else None
    corners = cache(lambda: documents.parse_json(file, str(text).encode(errors="replace")))
    position = 0
    for (begin, end), name in spans:
        if begin != position:
            raise file.damaged(f"the data of {name!r} does not start where the last tensor's ends")
        entry = header.pop(name)
        part = data.part(begin, end - begin)
        describe = partial(_describe, name, entry["dtype"], entry["shape"], part)
        share = partial(_share, file, name, describe, corners) if text else None
        yield Entry((name,), describe, share)
        position = end
    texts = [key for key in metadata if key != "format"] if isinstance(metadata, dict) else []
    yield from (Entry((key,), None) for key in texts)


def _describe(name: str, code: str, shape: list[Any], data: FileBytes) -> Array:
    if code not in _DTYPES:
        raise headers.unknown_dtype(data.file, name, code)
    return headers.dense(name, _DTYPES[code], shape, data)


def _share(
    file: File, name: str, describe: Callable[[], Array], corners: Callable[[], dict[str, Any]]
) -> Share:
    array = describe()
    # A tool that adds a tensor may keep the metadata of the rest.
    match corners().get(name, {"saved_offsets": [0] * len(array.shape)}):
        case {"saved_offsets": list(corner)} if all(map(headers.is_count, corner)):
            return Share(array.dtype, None, (Piece(array, tuple(corner)),))
    raise file.damaged(f"its {_CORNERS} does not say where {name!r} belongs")


def _span(file: File, name: str, entry: Any) -> tuple[int, int]:
    match entry:
        case {"dtype": str(), "shape": list(), "data_offsets": [begin, end]}:
            if headers.is_count(begin) and headers.is_count(end):
                return begin, end
    raise file.damaged(f"the entry for {name!r} lacks a valid dtype, shape or data_offsets")


def lay_out(tensors: Sequence[Tensor], library: str = "pt") -> list[Segment]:
    # Widest dtype first keeps every tensor aligned. MindSpore needs the keys in the data's order,
    # and transformers 4 the metadata.
    ordered = sorted(tensors, key=lambda tensor: -tensor.dtype.size)
    entries = [f'"{_METADATA}":{{"format":"{library}"}}']
    position = 0
    for tensor in ordered:
        if tensor.name == _METADATA:
            raise Error(f"safetensors reserves the name {_METADATA!r}. Choose another format.")
        entry = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [position, position + tensor.nbytes],
        }
        entries.append(f"{_compact(tensor.name)}:{_compact(entry)}")
        position += tensor.nbytes
    header = f"{{{','.join(entries)}}}".encode()
    header += b" " * (-len(header) % 8)
    if len(header) > limits.MOST_HEADER_BYTES:
        raise Error(
            f"{len(tensors):,} tensors are too many for one safetensors header. "
            "Write a folder, with a lower --max-shard-size."
        )
    return [_LENGTH.pack(len(header)), header, *(Data(each, each.nbytes) for each in ordered)]


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def validate(path: Path) -> None:
    """Have the reference implementation check the header against the file."""
    try:
        # It maps the whole file, which a limit on address space or the file system may forbid.
        with suppress(MemoryError, OSError), safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise Error(
            f"The safetensors library rejects what streamvit wrote ({error}). Please report this.",
            kind="internal",
        ) from error


FORMAT = FileFormat(
    "safetensors", (".safetensors",), _CODES, recognise, read, lay_out, validate=validate
)

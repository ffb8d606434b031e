"""safetensors: a length, a JSON header of that length, then the data with no gaps."""

import json
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from io import BytesIO
from operator import itemgetter
from pathlib import Path
from typing import Any

from streamvit.errors import Error
from streamvit.formats import Entry, FileFormat, Piece, Segment, Share
from streamvit.formats.common import headers
from streamvit.formats.common.named_checksum import NamedChecksum, Span
from streamvit.io import documents, json_documents, limits
from streamvit.io.files import File, FileBytes, HeldBytes
from streamvit.sizes import MIB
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
# From MindSpore's metadata: a key, and the value under the name of a tensor that passes for int8.
_CRC, _INT4 = "crc_num", "Int4"
_SHORTEST_ENTRY = len('"":{"dtype":"","shape":[],"data_offsets":[0,0]}')

_MOST_VALIDATED = 1 * MIB  # Of header. The library takes six times that to parse it.
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def recognise(head: bytes) -> bool:
    return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{")


def read(file: File) -> Iterator[Entry]:
    return read_within(FileBytes.whole(file))


def read_within(whole: FileBytes) -> Iterator[Entry]:
    file, header = whole.file, _header(whole)
    if header.size > _SHORTEST_ENTRY * limits.MOST_ENTRIES:
        _count(header, limits.Tally(file, "tensors", limits.MOST_ENTRIES))
    metadata: dict[str, Any] = {}
    spans = []
    for name, value in json_documents.members(header, _METADATA):
        if name != _METADATA:
            spans.append(_span(file, name, value))
        elif isinstance(value, Iterator):
            metadata = _metadata(header, value)
    limits.check_limit(file, "tensors", len(spans), limits.MOST_ENTRIES)
    spans.sort(reverse=True)

    data = whole.after(_LENGTH.size + header.size)
    # A file that is cut short should say how long all of it would be.
    data_size = data.section(0, max(map(itemgetter(1), spans), default=0)).size
    if data.size > data_size:
        raise file.damaged(f"{data.size - data_size:,} bytes follow its last tensor")
    if metadata.get("format") == "ms" and _CRC in metadata:
        if not (isinstance(crc := metadata.pop(_CRC), str) and re.fullmatch("[0-9]{1,10}", crc)):
            raise file.damaged(f"its {_CRC} is not a number")
        checksum = NamedChecksum(file, data.offset, data.size, int(crc), "its data", tuple(spans))
        data = replace(data, checksum=checksum)

    corners = cache(partial(_corners, header)) if metadata.get(_CORNERS) else None
    start, position, sizes = data.offset, 0, dict[int, int]()
    while spans:
        begin, end, name, code, shape = spans.pop()
        if begin != position:
            raise file.damaged(f"the data of {name!r} does not start where the last tensor's ends")
        if metadata.get(name) == _INT4:
            code = metadata.pop(name)
        size = sizes.setdefault(end - begin, end - begin)  # One object for all that are equal.
        stored = _Stored(name, code, shape, data, start + begin, size)
        yield Entry((name,), stored, partial(_share, stored, corners) if corners else None)
        position = end
    yield from (Entry((key,), None) for key in metadata if key != "format")


def check_shards(source: object, files: Iterable[File]) -> None:
    """Check a whole checkpoint's limits before any shard's entries take their memory."""
    wholes = map(FileBytes.whole, files)
    found = [_header(whole) for whole in wholes if recognise(documents.head(whole, 16))]
    size = sum(each.size for each in found)
    entries, letters = headers.tallies(source)
    if size > _SHORTEST_ENTRY * entries.limit:
        for header in found:
            _count(header, entries)
    if size > letters.limit:
        for header in found:
            names = (name for name, _ in json_documents.outline(header) if name != _METADATA)
            letters.add(sum(len(name) + 1 for name in names))


def _header(whole: FileBytes) -> FileBytes:
    [length] = _LENGTH.unpack(documents.head(whole, _LENGTH.size))
    limits.check_limit(whole.file, "bytes of header", length, limits.MOST_HEADER_BYTES)
    return whole.section(_LENGTH.size, length)


def _count(header: FileBytes, tensors: limits.Tally) -> None:
    for name, keys in json_documents.outline(header):
        if name == _METADATA:
            limits.check_limit(header.file, "keys of metadata", keys, limits.MOST_ENTRIES)
        else:
            tensors.add(1)


def _metadata(header: FileBytes, members: json_documents.Members) -> dict[str, Any]:
    """Collect the metadata's keys, with the few values that say how to read the tensors."""
    found: dict[str, Any] = {}
    for key, text in members:
        if len(found) == limits.MOST_ENTRIES // 10:  # The rest is counted before it is held.
            _count(header, limits.Tally(header.file, "tensors", limits.MOST_ENTRIES))
        found[key] = text if key in ("format", _CRC) or text == _INT4 else bool(text)
    return found


@dataclass(slots=True)
class _Stored:
    """Makes a tensor's array when called. A partial would take four times the memory."""

    name: str
    code: str
    shape: Sequence[Any]
    data: FileBytes  # That of all the file's tensors.
    offset: int
    size: int

    def __call__(self) -> Array:
        if self.code not in _DTYPES:
            raise headers.unknown_dtype(self.data.file, self.name, self.code)
        own = FileBytes(self.data.file, self.offset, self.size, self.data.checksum)
        return headers.dense(self.name, _DTYPES[self.code], self.shape, own)


def _corners(header: FileBytes) -> dict[str, Any]:
    """Read where each piece belongs. That text may be so long that the first pass skipped it."""
    metadata = json_documents.members_under(header, _METADATA, longest=header.size)
    text = next((text for key, text in metadata if key == _CORNERS), "")
    return json_documents.read_object(HeldBytes(header.file, str(text).encode(errors="replace")))


def _share(stored: _Stored, corners: Callable[[], dict[str, Any]]) -> Share:
    name, array = stored.name, stored()
    # A tool that adds a tensor may keep the metadata of the rest.
    match corners().get(name, {"saved_offsets": [0] * len(array.shape)}):
        case {"saved_offsets": list(corner)} if all(map(headers.is_count, corner)):
            return Share(array.dtype, None, (Piece(array, tuple(corner)),))
    raise stored.data.file.damaged(f"its {_CORNERS} does not say where {name!r} belongs")


def _span(file: File, name: str, entry: Any) -> Span:
    # A match statement would take as long as all the parsing.
    try:
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if type(shape) is list and type(begin) is type(end) is int and 0 <= begin <= end:
            return begin, end, name, sys.intern(code), _shared(*shape)
    except (LookupError, TypeError, ValueError):
        pass
    raise file.damaged(f"the entry for {name!r} lacks a valid dtype, shape or data_offsets")


@lru_cache(maxsize=1024, typed=True)
def _shared(*sizes: Any) -> tuple[Any, ...]:
    """Return one tuple for all equal shapes, since tensors mostly repeat them."""
    return sizes


def lay_out(tensors: Sequence[Tensor], library: str = "pt") -> list[Segment]:
    # Widest dtype first keeps every tensor aligned. MindSpore needs the keys in the data's order,
    # and transformers 4 the metadata.
    ordered = sorted(tensors, key=lambda tensor: -tensor.dtype.size)
    text, position = BytesIO(), 0
    text.write(f'{{"{_METADATA}":{{"format":"{library}"}}'.encode())
    for tensor in ordered:
        if tensor.name == _METADATA:
            raise Error(f"safetensors reserves the name {_METADATA!r}. Choose another format.")
        shape, end = ",".join(map(str, tensor.shape)), position + tensor.nbytes
        text.write(
            f',{_quoted(tensor.name)}:{{"dtype":"{_CODES[tensor.dtype]}","shape":[{shape}],'
            f'"data_offsets":[{position},{end}]}}'.encode()
        )
        position = end
    text.write(b"}" + b" " * (-(text.tell() + 1) % 8))
    header = text.getvalue()
    if len(header) > limits.MOST_HEADER_BYTES:
        raise Error(
            f"{len(tensors):,} tensors are too many for one safetensors header. "
            "Write a folder, with a lower --max-shard-size."
        )
    return [_LENGTH.pack(len(header)), header, *ordered]


def validate(path: Path) -> None:
    """Have the reference implementation check the header against the file."""
    with path.open("rb") as file:
        if _LENGTH.unpack(file.read(_LENGTH.size))[0] > _MOST_VALIDATED:
            return
    from safetensors import SafetensorError, safe_open  # Other jobs are spared its memory.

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

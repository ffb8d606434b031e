"""The limits and checks that every reader applies to what a header claims."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import prod
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from streamvit.dtypes import DType
from streamvit.errors import Error
from streamvit.formats.base import Entry
from streamvit.lazy.adjusted import Adjusted
from streamvit.lazy.arrays import Array, Strided
from streamvit.lazy.encoded import Blob, Encoded
from streamvit.lazy.files import File
from streamvit.lazy.storage import FileBytes, Seekable
from streamvit.remote.paths import Location
from streamvit.sizes import MIB

MOST_HEADER_BYTES = 100_000_000  # As in the safetensors library.
MOST_ENTRIES = 500_000
MOST_NAME_BYTES = 1024
MOST_AXES = 32
MOST_DEPTH = 100
# Over all the files of a checkpoint.
MOST_ENTRIES_IN_ALL = 2_000_000
MOST_CHUNKS_IN_ALL = 4_000_000
MOST_LETTERS_IN_ALL = 128 * MIB


def check_limit(source: File | str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise _past_limit(source, what, count, limit)


def _past_limit(source: File | str, what: str, count: int, limit: int) -> Error:
    return Error(
        f"{source} is past a limit: it has {count:,} {what}, and streamvit reads {limit:,} at "
        "most. If it is not damaged, save it again within that limit."
    )


def check_depth(source: File | str, depth: int) -> None:
    check_limit(source, "levels of nesting or more", depth, MOST_DEPTH)


@dataclass(slots=True)
class Tally:
    """A limit on a sum, for work that a file can ask for again and again in a few bytes."""

    source: File | str
    what: str
    limit: int
    count: int = 0

    def add(self, count: int) -> None:
        self.count += count
        if self.count > self.limit:
            raise _past_limit(self.source, f"{self.what} or more", self.count, self.limit)


def bounded(source: File | str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """A branch's key is stored once, and is a part of every name below it."""
    count = Tally(source, "entries", MOST_ENTRIES_IN_ALL)
    letters = Tally(source, "characters in its names", MOST_LETTERS_IN_ALL)
    for entry in entries:
        check_depth(source, len(entry.keys))
        count.add(1)
        letters.add(sum(map(len, entry.keys)) + len(entry.keys))
        yield entry


def head(data: Blob, count: int) -> bytes:
    """The first `count` bytes, or all where there are fewer."""
    if not isinstance(data, Encoded):
        with data.stream() as stream:
            return stream.read(min(count, data.size))
    collected = bytearray()
    with closing(data.pieces()) as pieces:
        while len(collected) <= count and (piece := next(pieces, None)):
            collected += piece
    return bytes(collected[:count])


def load(data: Blob) -> bytes:
    check_limit(data.file, "bytes of header", data.size, MOST_HEADER_BYTES)
    return head(data, data.size)


def take(file: File, stream: BinaryIO, count: int) -> bytes:
    taken = stream.read(count)
    if len(taken) < count:
        raise file.damaged("it is truncated, or a length in it is wrong")
    return taken


def skip(data: Seekable, stream: BinaryIO, count: int) -> Seekable:
    """The next `count` bytes of a stream over `data`, left unread."""
    skipped = data.part(stream.tell(), count)
    stream.seek(count, os.SEEK_CUR)
    return skipped


def path_inside(folder: Location, name: object, named_by: File) -> Location:
    """The name is checked as text. Links are followed: the Hub's cache is made of them."""
    if isinstance(name, str) and name.isprintable():
        path = PurePosixPath(name.replace("\\", "/"))
        if not path.is_absolute() and ".." not in path.parts:
            return folder / name
    raise Error(f"{named_by} names {name!r}, which is not a file inside its folder. Correct it.")


def read_json(file: File) -> dict[str, Any]:
    return parse_json(file, load(FileBytes.whole(file)))


def parse_json(file: File, raw: bytes) -> dict[str, Any]:
    """A JSON object, in any encoding that an editor may have saved it in."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        parsed = dict(pairs)
        if len(parsed) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise file.damaged(f"its JSON has the key {key!r} twice")
        return parsed

    try:
        parsed = json.loads(raw, object_pairs_hook=without_repeats)
    except RecursionError:
        raise file.damaged("its JSON is nested too deeply") from None
    except ValueError as error:
        raise file.damaged(f"its JSON is not valid ({error})") from None
    if not isinstance(parsed, dict):
        raise file.damaged("its JSON is not an object")
    _check_nesting(file, parsed)
    return parsed


def _check_nesting(file: File, root: Any) -> None:
    level, depth = [root], 0
    while level:
        depth += 1
        check_depth(file, depth)
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]


def check_name(source: File | str, name: str) -> None:
    try:
        check_limit(source, "bytes in a name", len(name.encode()), MOST_NAME_BYTES)
    except UnicodeEncodeError:
        raise Error(f"The name {name!r} in {source} is not valid Unicode. Rename it.") from None


def check_shape(file: File, name: str, dtype: DType, shape: Sequence[Any]) -> None:
    check_limit(file, f"axes in {name!r}", len(shape), MOST_AXES)
    # An empty tensor's other sizes are bounded by nothing else.
    if not all(map(is_count, shape)) or prod(filter(None, shape)) * dtype.size >= 1 << 63:
        raise file.damaged(f"{name!r} has an impossible shape")


def dense(
    name: str,
    dtype: DType,
    shape: Sequence[int],
    data: Blob,
    *,
    fortran_order: bool = False,
    big_endian: bool = False,
) -> Array:
    """An array that fills its data, once its shape and that data's size are known to agree."""
    check_shape(data.file, name, dtype, shape)
    if (needed := prod(shape) * dtype.size) != data.size:
        raise data.file.damaged(
            f"{name!r} is {dtype} {list(shape)}, which takes {needed:,} bytes, "
            f"but it has {data.size:,}"
        )
    source = Adjusted(data, dtype, "swap bytes") if big_endian else data
    if not fortran_order:
        return Strided.in_c_order(source, dtype, tuple(shape))
    backwards = Strided.in_c_order(source, dtype, tuple(reversed(shape)))
    return backwards.permute(tuple(reversed(range(len(shape)))))


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def unknown_dtype(file: File, name: str, dtype: object) -> Error:
    return Error(
        f"{name!r} in {file} has the dtype {dtype!r}, which streamvit does not read. "
        "Save it again in an ordinary float or integer type."
    )

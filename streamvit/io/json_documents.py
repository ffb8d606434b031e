"""JSON from a file: measured before it is parsed, and parsed in batches where it may be large.

The json module does all the parsing. What is here only finds the brackets and commas that lie
outside strings, which tell how much there is and where it can be cut. An event parser would be
several times slower, hold each long string whole, and refuse the `Infinity` of real configs.
"""

import io
import json
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamvit.errors import Error
from streamvit.io import limits
from streamvit.io.files import File, FileBytes, HeldBytes, Seekable
from streamvit.io.remote.paths import RemotePath
from streamvit.sizes import KIB, MIB

PIECE = 128 * KIB

_QUOTE, _COMMA, _COLON, _OPEN, _CLOSE = b'",:{}'
_IS_MARK = bytes(code in b'",:{}[]' for code in range(256))
_STEPS = np.array([(code in b"{[") - (code in b"}]") for code in range(256)], np.int8)
_SPACE = b" \t\r\n"


@dataclass(frozen=True, slots=True)
class Unread:
    """A member's value that is too large to have been parsed with its neighbours."""

    data: Seekable


@dataclass(frozen=True, slots=True)
class _Marks:
    """The punctuation in one piece of a text."""

    offsets: NDArray[np.intp]
    codes: NDArray[np.uint8]
    depths: NDArray[np.intp]  # After each.


def read_file(file: File) -> dict[str, Any]:
    return read_object(FileBytes.whole(file))


def read_value(file: File) -> Any:
    """Parse a JSON file that need not hold an object."""
    return whole(Unread(in_utf8(FileBytes.whole(file))))


def read_fields(file: File, keys: Collection[str]) -> dict[str, Any]:
    """These members of a JSON object that may be large. A large one is left `Unread`."""
    root = Unread(in_utf8(FileBytes.whole(file)))
    count = limits.Tally(file, "values in its JSON", limits.MOST_JSON_VALUES)
    found: dict[str, Any] = {}
    for batch in batches(root):
        count.add(len(batch))
        found |= {key: batch[key] for key in keys if key in batch}
    return found


def read_object(data: Seekable) -> dict[str, Any]:
    """All of one, in any encoding that an editor may have saved it in."""
    parsed = whole(Unread(in_utf8(data)))
    if not isinstance(parsed, dict):
        raise _no_object(data.file)
    return parsed


def whole(value: Any) -> Any:
    """A member's value, however large."""
    if not isinstance(value, Unread):
        return value
    data = value.data
    values = limits.Tally(data.file, "values in its JSON", limits.MOST_JSON_VALUES)
    for marks in _marks(data):
        values.add(int(np.count_nonzero((marks.codes == _COMMA) | (_STEPS[marks.codes] > 0))))
    return _parse(data.file, b"".join(_pieces(data)))


def in_utf8(data: Seekable) -> Seekable:
    limits.check_limit(data.file, "bytes of header", data.size, limits.MOST_HEADER_BYTES)
    if data.size <= PIECE:  # Read once, for all the passes.
        data = HeldBytes(data.file, b"".join(_pieces(data)))
    with data.stream() as stream:
        encoding = json.detect_encoding(stream.read(4))
        if encoding.startswith("utf-8"):
            return data if encoding == "utf-8" else data.part(3, data.size - 3)
        stream.seek(0)
        text, recoded = io.TextIOWrapper(stream, encoding, "surrogatepass"), io.BytesIO()
        try:
            while piece := text.read(PIECE):
                recoded.write(piece.encode(errors="surrogatepass"))
        except UnicodeError as error:
            raise _invalid(data.file, error) from None
    return HeldBytes(data.file, recoded.getvalue())


def is_object(value: Any) -> bool:
    if isinstance(value, Unread):
        return next(_solid(value.data), b"").startswith(b"{")
    return isinstance(value, dict)


def batches(value: dict[str, Any] | Unread) -> Iterator[dict[str, Any]]:
    """An object's members, some at a time. The value of a large one is `Unread`."""
    if not isinstance(value, Unread):
        yield value
    elif value.data.size <= PIECE:
        yield read_object(value.data)
    else:
        # Keys are compared by hash first, so that they need not be held.
        hashes = array("q")
        for batch in _batches(value.data):
            hashes.extend(map(hash, batch))
            yield batch
        ordered = np.frombuffer(hashes, np.int64)
        ordered.sort()
        if shared := set(ordered[1:][ordered[1:] == ordered[:-1]][:100].tolist()):
            keys = (key for batch in _batches(value.data) for key in batch if hash(key) in shared)
            _check_distinct(value.data.file, keys)


def count_members(value: dict[str, Any] | Unread, tally: limits.Tally) -> None:
    """Without parsing, which takes several times as long."""
    if not isinstance(value, Unread):
        tally.add(len(value))
        return
    for marks in _marks(value.data):
        tally.add(int(np.count_nonzero((marks.codes == _COLON) & (marks.depths == 1))))


def mentions(value: Unread, text: str) -> bool:
    """Is this string anywhere in it, in its plain spelling?"""
    wanted = json.dumps(text).encode()
    pairs = pairwise(chain([b""], _pieces(value.data)))
    return any(wanted in before[-len(wanted) :] + piece for before, piece in pairs)


def members(value: dict[str, Any] | Unread) -> Iterator[tuple[str, Any]]:
    for batch in batches(value):
        yield from batch.items()


def _batches(data: Seekable) -> Iterator[dict[str, Any]]:
    file, cuts = data.file, _cuts(data)
    with data.stream() as stream:
        for before, after in pairwise(cuts):
            size = after - before - 1
            stream.seek(before + 1)
            if size <= PIECE:
                batch = _parse(file, b"{%b}" % stream.read(size), before)
            else:
                batch = _large_member(data.part(before + 1, size))
            if not batch and len(cuts) > 2:
                raise _invalid(file, f"a member is missing near byte {before:,}")
            yield batch


def _cuts(data: Seekable) -> list[int]:
    """An object's braces, and some of its commas. Between two lies one member, or a few small."""
    if not is_object(Unread(data)):
        raise _no_object(data.file)
    cuts: list[int] = []
    for marks in _marks(data):
        ends = np.flatnonzero(marks.depths == 0)
        is_cut = (marks.depths == 1) & ((marks.codes == _COMMA) | (marks.codes == _OPEN))
        found = marks.offsets[is_cut & (np.cumsum(marks.depths == 0) == 0)]
        cuts += dict.fromkeys([*found[:1].tolist(), *found[-1:].tolist()])
        if len(ends):
            end = int(marks.offsets[ends[0]])
            if marks.codes[ends[0]] != _CLOSE or any(_solid(_after(data, end))):
                raise _invalid(data.file, f"it does not end with a brace at byte {end:,}")
            return [*cuts, end]
    raise _invalid(data.file, "it does not end")


def _large_member(data: Seekable) -> dict[str, Unread]:
    for marks in _marks(data):
        if len(marks.codes):
            colon = int(marks.offsets[0])
            if marks.codes[0] != _COLON:
                break
            if colon > PIECE:
                limits.check_limit(data.file, "bytes in a name", colon, limits.MOST_NAME_BYTES)
            [key] = _parse(data.file, b"{%b:0}" % b"".join(_pieces(data.part(0, colon))))
            return {key: Unread(_after(data, colon))}
    if any(_solid(data)):
        raise _invalid(data.file, "a member has no key")
    return {}


def _marks(data: Seekable) -> Iterator[_Marks]:
    start = depth = 0
    in_string = is_escaped = False
    for piece in _pieces(data):
        plain = b"_" + piece[1:] if is_escaped else piece
        if b"\\" in plain:
            plain = plain.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        is_escaped = plain.endswith(b"\\")
        offsets = np.flatnonzero(np.frombuffer(plain.translate(_IS_MARK), np.bool_))
        if len(offsets):
            codes = np.frombuffer(plain, np.uint8).take(offsets)
            is_quote = codes == _QUOTE
            inside = np.logical_xor.accumulate(is_quote) ^ in_string
            in_string = bool(inside[-1])
            outside = np.flatnonzero(~(inside | is_quote))
            codes = codes.take(outside)
            depths = depth + np.cumsum(_STEPS.take(codes), dtype=np.intp)
            if len(depths):
                limits.check_depth(data.file, int(depths.max()))
                depth = int(depths[-1])
                yield _Marks(start + offsets.take(outside), codes, depths)
        start += len(piece)


def _pieces(data: Seekable) -> Iterator[bytes]:
    if isinstance(data, FileBytes) and isinstance(data.file.path, RemotePath) and data.size > PIECE:
        # Together, and not with a round trip for each piece.
        span = range(data.offset, data.offset + data.size)
        data.file.path.fetch_headers(span[at : at + MIB] for at in range(0, data.size, MIB))
    with data.stream() as stream:
        for start in range(0, data.size, PIECE):
            yield stream.read(min(PIECE, data.size - start))


def _solid(data: Seekable) -> Iterator[bytes]:
    """The pieces that are not blank, each from its first character."""
    return filter(None, (piece.lstrip(_SPACE) for piece in _pieces(data)))


def _after(data: Seekable, offset: int) -> Seekable:
    return data.part(offset + 1, data.size - offset - 1)


def _parse(file: File, raw: bytes, start: int | None = None) -> Any:
    """`start` is where a batch lies in its object. Its lines and columns would mislead."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        parsed = dict(pairs)
        if len(parsed) < len(pairs):
            _check_distinct(file, (key for key, _ in pairs))
        return parsed

    try:
        return json.loads(raw.decode(errors="surrogatepass"), object_pairs_hook=without_repeats)
    except ValueError as error:
        if start is not None and isinstance(error, json.JSONDecodeError):
            raise _invalid(file, f"{error.msg}: near byte {start + error.pos:,}") from None
        raise _invalid(file, error) from None


def _check_distinct(file: File, keys: Iterable[str]) -> None:
    [(key, count)] = Counter(keys).most_common(1)
    if count > 1:
        raise file.damaged(f"its JSON has the key {key!r} twice")


def _invalid(file: File, reason: object) -> Error:
    return file.damaged(f"its JSON is not valid ({reason})")


def _no_object(file: File) -> Error:
    return file.damaged("its JSON is not an object")

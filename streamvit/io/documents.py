"""The small things that are read whole: headers, JSON, and the TOML that users write."""

import json
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from streamvit.errors import Error, UsageError
from streamvit.io import limits
from streamvit.io.compression import Blob, Encoded
from streamvit.io.files import File, FileBytes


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
    limits.check_limit(data.file, "bytes of header", data.size, limits.MOST_HEADER_BYTES)
    return head(data, data.size)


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
        limits.check_depth(file, depth)
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]


def read_toml(path: Path, most_bytes: int, longest_line: int, role: str) -> dict[str, Any]:
    """Lines are limited because tomllib's time grows with the square of a dotted key's length."""
    file = File.at(path)
    limits.check_limit(file, "bytes", file.size, most_bytes)
    raw = load(FileBytes.whole(file))
    with mistakes_in(role):
        try:
            text = raw.decode(json.detect_encoding(raw))  # The encodings that JSON may have.
            if max(map(len, text.split("\n"))) > longest_line:
                raise Error(f"it has a line of more than {longest_line} characters")
            return tomllib.loads(text)
        except UnicodeError:
            raise Error("it is not in UTF-8") from None
        except RecursionError:
            raise Error("it is nested too deeply") from None
        except ValueError as error:
            raise Error(f"it is not TOML: {error}") from None


@contextmanager
def mistakes_in(role: str) -> Iterator[None]:
    """Say which file an error is about. `role` starts the sentence."""
    try:
        yield
    except Error as error:
        raise UsageError(f"{role} has a mistake: {str(error).removesuffix('.')}.") from None

"""TOML: our own tables, and the files that users write, whose mistakes are told by their line."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from streamvit.errors import Error, ExternalError, UsageError
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes

_CLOSERS = {"[": "]", "{": "}"}
# TOML's four kinds of string and its comments, and outside them the brackets and ends of lines.
_TOML_TOKEN = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"' r"|'''.*?'{3,5}|'[^']*'|#[^\n]*|[][{}\n]",
    re.DOTALL,
)


def read_packaged(folder: Traversable) -> dict[str, Any]:
    """Parse our own TOML files by name, in order. A folder counts as one file of all it holds."""
    found = {}
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            found[entry.name] = whole = dict[str, Any]()
            for document in read_packaged(entry).values():
                for key, value in document.items():
                    whole[key] = whole[key] | value if key in whole else value
        elif entry.name.endswith(".toml"):
            found[entry.name.removesuffix(".toml")] = tomllib.loads(entry.read_text("utf-8"))
    return found


class MistakeError(Error):
    """A mistake in a user's TOML file, under these keys."""

    def __init__(self, message: str, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = keys


def read_toml(
    path: Path, most_bytes: int, longest_line: int, role: str
) -> tuple[dict[str, Any], str]:
    """Parse a user's TOML file, and return its text too.

    Lines are limited, as tomllib's time is the square of a key's length.
    """
    file = File.at(path)
    limits.check_limit(file, "bytes", file.size, most_bytes)
    with mistakes_in(role):
        text = documents.read_text(FileBytes.whole(file))
        if max(map(len, text.split("\n"))) > longest_line:
            raise Error(f"it has a line of more than {longest_line} characters")
        try:
            return tomllib.loads(text), text
        except RecursionError:
            raise Error("it is nested too deeply") from None
        except ValueError as error:
            raise Error(f"it is not TOML: {error}") from None


@contextmanager
def under(*keys: str) -> Iterator[None]:
    """Treat an error in the block as a mistake at these keys."""
    try:
        yield
    except Error as error:
        inner = error.keys if isinstance(error, MistakeError) else ()
        raise MistakeError(str(error), inner or keys) from None


@contextmanager
def mistakes_in(role: str, text: str = "") -> Iterator[None]:
    """Say which file an error is about, and where in its text. `role` starts the sentence."""
    try:
        yield
    except ExternalError:
        raise
    except Error as error:
        line = line_of(error.keys, text) if isinstance(error, MistakeError) else None
        place = f" on line {line}" if line else ""
        raise UsageError(f"{role} has a mistake{place}: {str(error).removesuffix('.')}.") from None


def line_of(keys: Sequence[str], text: str) -> int | None:
    """Find the line of the last of these keys that the TOML has. A list's keys count from 1.

    tomllib keeps no places, so this seeks the fewest lines in which it finds as many of them.
    """
    cuts = list(_cuts(text + "\n"))

    def found_by(cut: tuple[int, str]) -> int:
        return _keys_found(keys, tomllib.loads(f"{text[: cut[0]]}\n{cut[1]}"))

    if not (most := found_by(cuts[-1])):
        return None
    before, _ = cuts[bisect_left(cuts, most, key=found_by) - 1]
    return text.count("\n", 0, before) + 1


def _cuts(text: str) -> Iterator[tuple[int, str]]:
    """Yield each start of a line outside a string, with the brackets that would close there."""
    closing = ""
    yield 0, closing
    for token in _TOML_TOKEN.finditer(text):
        if token[0] == "\n":
            yield token.end(), closing
        elif token[0] in _CLOSERS:
            closing = _CLOSERS[token[0]] + closing
        elif token[0] in _CLOSERS.values():
            closing = closing[1:]


def _keys_found(keys: Sequence[str], node: Any) -> int:
    if isinstance(node, list):
        node = {str(number): item for number, item in enumerate(node, start=1)}
    if keys and isinstance(node, dict) and keys[0] in node:
        return 1 + _keys_found(keys[1:], node[keys[0]])
    return 0

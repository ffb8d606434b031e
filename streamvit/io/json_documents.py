"""JSON from a file. The json module parses what is wanted whole, and ijson what may be large.

Both refuse a key that occurs twice. Only the json module takes the `Infinity` and `NaN` of configs.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, TextIO

from streamvit.errors import Error
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes, Seekable
from streamvit.sizes import KIB, MIB

SMALL = MIB  # A document up to this size is always parsed whole.
PIECE = 16 * KIB
LONGEST_TEXT = MIB
SKIPPED = "(a text of more than a MiB)"  # Stands for a longer one.

Event = tuple[str, Any]  # Of ijson's `basic_parse`.
Members = Iterator[tuple[str, Any]]

_VALUES = "values in its JSON"
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def read_file(file: File) -> dict[str, Any]:
    return read_object(FileBytes.whole(file))


def read_object(data: Seekable) -> dict[str, Any]:
    if not isinstance(parsed := read_value(data), dict):
        raise _no_object(data.file)
    return parsed


def read_value(data: Seekable) -> Any:
    """Parse a document whole. A large one is first measured by its commas and brackets."""
    file = data.file

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(parsed := dict(pairs)) < len(pairs):
            raise _repeated(file, Counter(key for key, _ in pairs).most_common(1)[0][0])
        return parsed

    documents.expect(data)
    if data.size > limits.MOST_JSON_VALUES:
        values = limits.Tally(file, _VALUES, limits.MOST_JSON_VALUES)
        with documents.as_text(data) as text:
            while piece := text.read(PIECE):
                values.add(sum(map(piece.count, ",[{")))
    try:
        parsed = json.loads(documents.read_text(data), object_pairs_hook=without_repeats)
    except RecursionError:
        limits.check_depth(file, limits.MOST_DEPTH + 1)
    except ValueError as error:
        raise _invalid(file, error) from None
    level, depth = [parsed], 0
    while level := [each for each in level if type(each) in (dict, list)]:
        limits.check_depth(file, depth := depth + 1)
        level = [*chain.from_iterable(it.values() if type(it) is dict else it for it in level)]
    return parsed


def members(data: Seekable, large: str | None = None, longest: int | None = None) -> Members:
    """Yield the members of an object that may be large, each parsed as it is reached.

    An object under the key `large` comes as an iterator of its own members, which is good until
    the next member is asked for. `longest` is as for `parsing`.
    """
    if data.size <= SMALL:
        for key, value in read_object(data).items():
            yield key, iter(value.items()) if key == large and type(value) is dict else value
        return
    documents.expect(data)
    with parsing(data, limits.Tally(data.file, _VALUES, limits.MOST_ENTRIES), longest) as parser:
        yield from _members(parser, 1, large)


def members_under(data: Seekable, large: str, longest: int | None = None) -> Members:
    """Yield the members of the object under this key, if there is one."""
    for _, value in members(data, large, longest):
        if isinstance(value, Iterator):
            yield from value


def _members(parser: "Parser", depth: int, large: str | None = None) -> Members:
    for key, first in parser.members():
        parser.values.count = 0  # The limit is on each member.
        if key == large and first[0] == "start_map":
            yield key, (inner := _members(parser, depth + 1))
            deque(inner, maxlen=0)
        else:
            yield key, parser.value(first, depth)


def outline(data: Seekable) -> Iterator[tuple[str, int]]:
    """Yield each key of an object with the number of keys in its value, and hold none of them."""
    documents.expect(data)
    with parsing(data, limits.Tally(data.file, _VALUES, 0)) as parser:
        key, count, depth = "", 0, 1
        for event, value in parser.events:
            if event == "map_key":
                key, count = (value, 0) if depth == 1 else (key, count + (depth == 2))
                continue
            depth += _STEPS.get(event, 0)
            if depth == 1:
                yield key, count
            elif depth > limits.MOST_DEPTH:
                limits.check_depth(data.file, depth)


@dataclass(frozen=True, slots=True)
class Parser:
    """Makes values of ijson's events. Unlike ijson's own builders, it keeps to our limits."""

    file: File
    events: Iterator[Event]
    values: limits.Tally  # Of all that it builds.

    def members(self) -> Iterator[tuple[str, Event]]:
        """Yield each key of the object that has just begun, with the first event of its value."""
        seen, events = set(), self.events
        for _, key in events:
            if key is None:
                return
            if key in seen:
                raise _repeated(self.file, key)
            if key == SKIPPED:
                most = limits.MOST_NAME_BYTES
                limits.check_limit(self.file, "bytes in a name or more", MIB, most)
            seen.add(key)
            yield key, next(events)

    def items(self) -> Iterator[Event]:
        """Yield the first event of each item of the array that has just begun."""
        return iter(self.events.__next__, ("end_array", None))

    def value(self, first: Event, depth: int) -> Any:
        """Build the value that begins with this event, and lies within `depth` others."""
        event, value = first
        if event not in _STEPS:
            return value
        if depth >= limits.MOST_DEPTH:
            limits.check_depth(self.file, depth + 1)
        # A header has a million values, so the plain ones are spared every call.
        events, values, is_array = self.events, self.values, event == "start_array"
        built: Any = [] if is_array else {}
        for event, value in events:
            if value is None and _STEPS.get(event) == -1:
                break
            values.count += 1
            if values.count > values.limit:
                values.add(0)
            if is_array:
                built.append(self.value((event, None), depth + 1) if value is None else value)
            elif value in built:
                raise _repeated(self.file, value)
            else:
                first = next(events)
                built[value] = self.value(first, depth + 1) if first[1] is None else first[1]
        return built


@contextmanager
def parsing(data: Seekable, values: limits.Tally, longest: int | None = None) -> Iterator[Parser]:
    """Give a parser that stands within the document's object, and check what follows that.

    A text of more than `longest` characters is refused. Without that limit, one of more than
    LONGEST_TEXT is passed over, and SKIPPED takes its place.
    """
    with closing(_events(data, longest)) as batches:
        events = chain.from_iterable(batches)
        if next(events)[0] != "start_map":
            raise _no_object(data.file)
        yield Parser(data.file, events, values)
        deque(events, maxlen=0)


def _events(data: Seekable, longest: int | None) -> Generator[list[Event]]:
    import ijson  # Most jobs meet no large document.

    events, silence = ijson.sendable_list(), 0
    parser = ijson.basic_parse_coro(events, use_float=True)
    try:
        with documents.as_text(data) as text:
            for piece in filter(None, _pieces(data.file, text, longest)):
                parser.send(piece.encode())
                silence = 0 if events else silence + len(piece.strip())
                limits.check_limit(data.file, "digits or more in a number", silence, LONGEST_TEXT)
                yield events
                events.clear()
            parser.close()
    except ijson.JSONError as error:
        reason = re.split(r"\.?(?:\n|\\n)", str(error).removeprefix("b'"))[0]
        raise _invalid(data.file, reason[:100]) from None
    yield events


def _pieces(file: File, text: TextIO, longest: int | None) -> Iterator[str]:
    """Cut a document between its texts, since ijson holds a text and rescans it for each piece."""
    rest = ""
    while piece := text.read(PIECE + len(rest) // 8):
        plain = _unescaped(piece := rest + piece)
        end = plain.rindex('"') if plain.count('"') % 2 else len(piece)
        yield piece[:end]
        rest = piece[end:]
        if longest:
            limits.check_limit(file, "characters or more in a value", len(rest), longest)
        elif len(rest) > LONGEST_TEXT:
            rest = json.dumps(SKIPPED) + _after_text(rest[1:], text)
    if _unescaped(rest).count('"') % 2:
        raise _invalid(file, "a text does not end")
    yield rest


def _after_text(piece: str, text: TextIO) -> str:
    """Read on from a piece within a text, and return what was read beyond its closing quote."""
    while '"' not in (plain := _unescaped(piece)):
        if not (piece := text.read(PIECE)):
            return ""
        piece = "\\" * plain.endswith("\\") + piece
    return piece[plain.index('"') + 1 :]


def _unescaped(piece: str) -> str:
    return piece.replace("\\\\", "__").replace('\\"', "__") if "\\" in piece else piece


def _repeated(file: File, key: str) -> Error:
    return file.damaged(f"its JSON has the key {key!r:.200} twice")


def _invalid(file: File, reason: object) -> Error:
    return file.damaged(f"its JSON is not valid ({reason})")


def _no_object(file: File) -> Error:
    return file.damaged("its JSON is not an object")

"""Read tokenizer.json, a piece at a time."""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import chain, islice
from typing import Any

import ijson
import numpy as np

from streamvit.formats.gguf import Items
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.ledger import Ledger
from streamvit.sizes import MIB
from streamvit.tokenizer import pre_tokenizers
from streamvit.tokenizer.pre_tokenizers import Step
from streamvit.tokenizer.tokens import (
    MOST_MERGES,
    Added,
    Index,
    Kind,
    Tokens,
    Vocabulary,
    batches,
    numbered,
    reading,
    unknown,
)

MOST_OTHER_VALUES = 500_000  # Outside the vocabulary and the merges.
LONGEST_VALUE = MIB  # The parser starts a value anew with each piece of the file.

_PIECE = 32 * 1024
_Event = tuple[str, Any]


def read(file: File, ledger: Ledger) -> Vocabulary:
    with reading(file):
        return _vocabulary(file, dict(_members(file)), ledger)


def ids(file: File) -> Iterator[tuple[str, int]]:
    """Each token and its id. The added ones mostly come first, before the large rest is parsed."""
    for key, value in _members(file):
        if key == "added_tokens":
            yield from ((each.text, each.number) for each in value or ())
        elif key == "model":
            yield from numbered(value["vocab"])


def _members(file: File) -> Iterator[tuple[str, Any]]:
    limits.check_limit(file, "bytes", file.size, limits.MOST_HEADER_BYTES)
    with closing(_events(file)) as pieces:
        values = limits.Tally(file, "values beside its tokens and merges", MOST_OTHER_VALUES)
        parser = _Parser(file, chain.from_iterable(pieces), values)
        for event, _ in parser.events:  # To the end, where the parser objects to anything further.
            if event != "start_map":
                raise TypeError
            yield from parser.members(())


def _events(file: File) -> Generator[list[_Event]]:
    whole, events, silence = FileBytes.whole(file), ijson.sendable_list(), 0
    parser = ijson.basic_parse_coro(events, use_float=True)
    with whole.stream() as stream:
        text = TextIOWrapper(stream, json.detect_encoding(documents.head(whole, 4)))
        try:
            while piece := text.read(_PIECE):
                parser.send(piece.encode())
                silence = 0 if events else silence + len(piece)
                limits.check_limit(file, "characters or more in a value", silence, LONGEST_VALUE)
                yield events
                events.clear()
            parser.close()
        except (ijson.JSONError, UnicodeError) as error:
            reason = re.split(r"\.?(?:\n|\\n)", str(error).removeprefix("b'"))[0]
            raise file.damaged(f"its JSON is not valid ({reason:.100})") from None
    yield events


@dataclass(frozen=True)
class _Parser:
    """Builds plain values, but for the three large ones."""

    file: File
    events: Iterator[_Event]
    values: limits.Tally

    def value(self, first: _Event, path: tuple[str, ...]) -> Any:
        self.values.add(1)
        limits.check_depth(self.file, len(path))
        match first[0], path:
            case "start_map", ("model", "vocab"):
                return self._tokens()
            case "start_array", ("model", "vocab"):
                return self._unigrams()
            case "start_array", ("model", "merges"):
                return Items.of_texts(self._merges())
            case "start_map", ("added_tokens", ""):
                entry = dict(self.members(path))
                return added_token(entry["id"], entry)
            case "start_map", _:
                return dict(self.members(path))
            case "start_array", _:
                members = iter(self.events.__next__, ("end_array", None))
                return [self.value(each, (*path, "")) for each in members]
        return first[1]

    def members(self, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        seen = set()
        for _, key in iter(self.events.__next__, ("end_map", None)):
            if key in seen:
                raise self.file.damaged(f"its JSON has the key {key!r:.80} twice")
            seen.add(key)
            yield key, self.value(next(self.events), (*path, key))

    def _unigrams(self) -> Tokens:
        """Their texts, each of which stands in a pair with its score."""
        tokens = Tokens(self.file)
        for _ in iter(self.events.__next__, ("end_array", None)):
            (_, text), _, _ = islice(self.events, 3)
            tokens.append(text.encode())
        return tokens

    def _tokens(self) -> Tokens:
        tokens, events = Tokens(self.file), self.events
        kinds = tokens.kinds
        for event, text in events:
            if event == "end_map":
                break
            _, number = next(events)
            if type(number) is not int or number < 0:
                raise self.file.damaged(f"the id of {text!r:.80} is no whole number from 0 up")
            if number == len(kinds):
                tokens.append(text.encode())
            elif number > len(kinds) or kinds[number] == Kind.UNUSED:
                tokens.put(number, text.encode())
            else:
                raise self.file.damaged(f"two of its tokens have the id {number}")
        return tokens

    def _merges(self) -> Iterator[bytes]:
        """Each as its two parts with a space between, which is also how older files have them."""
        events = self.events
        for count, (event, merge) in enumerate(events):
            if event == "end_array":
                return
            if event == "start_array":
                merge = next(events)[1] + " " + next(events)[1]
                if next(events)[0] != "end_array":
                    raise self.file.damaged(f"its merge {merge!r:.80} has more than two parts")
            if count == MOST_MERGES:
                limits.check_limit(self.file, "merges or more", count + 1, MOST_MERGES)
            # No space is left in a text by the time of merging, so a part with one is never met.
            if merge.count(" ") < 2:
                yield merge.encode()


def added_token(number: int | None, entry: Step) -> Added:
    is_number = number is None or (type(number) is int and number >= 0)
    if not is_number or type(entry["content"]) is not str:
        raise TypeError
    is_special, strips_after = (bool(entry.get(key)) for key in ("special", "rstrip"))
    minds_neighbours = any(map(entry.get, ("lstrip", "single_word")))
    return Added(number, entry["content"], is_special, strips_after, minds_neighbours)


def _vocabulary(file: File, document: Step, ledger: Ledger) -> Vocabulary:
    model = document["model"]
    if (kind := model.get("type", "BPE" if "merges" in model else "WordPiece")) != "BPE":
        raise unknown(file, f"a model of the type {kind!r:.40}")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise unknown(file, f"the {key} {model[key]!r:.40}")
    tokens, merges, added = model["vocab"], model["merges"], document.get("added_tokens") or []
    if not (isinstance(tokens, Tokens) and all(isinstance(each, Added) for each in added)):
        raise TypeError
    index, around = Index(tokens), _around(file, document.get("post_processor"))
    _score(file, tokens, index, merges)

    steps = pre_tokenizers.steps_of(document.get("pre_tokenizer"))
    if not model.get("byte_fallback") or any(each["type"] == "ByteLevel" for each in steps):
        name = pre_tokenizers.name_of(file, document, ledger)
        return Vocabulary(tokens, index, name, merges, added=added, around=around)

    if model.get("ignore_merges"):
        raise unknown(file, "a SentencePiece model with ignore_merges")
    prefix = pre_tokenizers.space_prefix(file, document)
    marked = {b"<0x%02X>" % byte: Kind.BYTE for byte in range(256)}
    if model.get("unk_token"):
        marked[model["unk_token"].encode()] = Kind.UNKNOWN
    for number, mark in zip(index.find(marked), marked.values(), strict=True):
        if number >= 0:
            tokens.kinds[number] = mark
    return Vocabulary(tokens, index, space_prefix=prefix, added=added, around=around)


def _score(file: File, tokens: Tokens, index: Index, merges: Items) -> None:
    """SentencePiece makes the token of the highest score first, as BPE does the earliest merge."""
    scores, done = np.frombuffer(tokens.scores, np.float32), 0
    for batch in batches(merges.texts()):
        made = index.find([merge.replace(b" ", b"") for merge in batch])
        if made.min() < 0:
            raise file.damaged(f"its merge {batch[made.argmin()].decode()!r:.80} makes no token")
        np.maximum.at(scores, made, -np.arange(done, done + len(batch), dtype=np.float32))
        done += len(batch)


def _around(file: File, processor: Step | None) -> tuple[Sequence[int], Sequence[int]]:
    match [each for each in pre_tokenizers.steps_of(processor) if each["type"] != "ByteLevel"]:
        case []:
            return [], []
        case [{"type": "TemplateProcessing", "single": parts, "special_tokens": special}]:
            [middle] = (place for place, part in enumerate(parts) if "Sequence" in part)
            before, after = (
                [int(each) for part in side for each in special[part["SpecialToken"]["id"]]["ids"]]
                for side in (parts[:middle], parts[middle + 1 :])
            )
            return before, after
    raise unknown(file, f"the post_processor {json.dumps(processor):.300}")

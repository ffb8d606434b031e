"""Read tokenizer.json, a piece at a time."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from streamvit.formats.gguf import Items
from streamvit.io import json_documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.io.json_documents import Members, Parser
from streamvit.tokenizer import pre_tokenizers
from streamvit.tokenizer.tokens import MOST_MERGES, Index, Kind, Tokens, batches, numbered, reading
from streamvit.tokenizer.vocabulary import Added, Step, Vocabulary, unknown

MOST_OTHER_VALUES = 500_000  # Outside the vocabulary and the merges.

_ADDED = "added_tokens"


def read(file: File) -> Vocabulary:
    with reading(file):
        document = {
            key: [added_token(each["id"], each) for each in value] if key == _ADDED else value
            for key, value in _members(file)
        }
        return _vocabulary(file, document)


def added_entries(file: File) -> list[Step]:
    """Read the added tokens as the file spells them, and nothing that follows them."""
    return next(([*entries] for key, entries in _members(file) if key == _ADDED), [])


def ids(file: File) -> Iterator[tuple[str, int]]:
    """Yield each token and its id. The added ones mostly come before the large rest is parsed."""
    for key, value in _members(file):
        if key == _ADDED:
            yield from ((each["content"], each["id"]) for each in value)
        elif key == "model":
            yield from numbered(value["vocab"])


def _members(file: File) -> Members:
    """Yield the file's members. The added tokens come as an iterator, which must be used up."""
    values = limits.Tally(file, "values beside its tokens and merges", MOST_OTHER_VALUES)
    longest = json_documents.LONGEST_TEXT
    with json_documents.parsing(FileBytes.whole(file), values, longest) as parser:
        for key, first in parser.members():
            if (key, first[0]) == ("model", "start_map"):
                yield key, dict(_model(parser))
            elif (key, first[0]) == (_ADDED, "start_array"):
                yield key, (parser.value(each, 2) for each in parser.items())
            elif (key, first[0]) != (_ADDED, "null"):
                yield key, parser.value(first, 1)


def _model(parser: Parser) -> Iterator[tuple[str, Any]]:
    """Yield the model's members, with its tokens and its merges in flat arrays."""
    for key, first in parser.members():
        match key, first[0]:
            case "vocab", "start_map":
                yield key, _tokens(parser)
            case "vocab", "start_array":
                yield key, _unigrams(parser)
            case "merges", "start_array":
                yield key, Items.of_texts(_merges(parser))
            case _:
                yield key, parser.value(first, 2)


def _unigrams(parser: Parser) -> Tokens:
    """Read the texts of a Unigram model, each of which stands in a pair with its score."""
    tokens = Tokens(parser.file)
    for _ in parser.items():
        (_, text), _, _ = islice(parser.events, 3)
        tokens.append(text.encode())
    return tokens


def _tokens(parser: Parser) -> Tokens:
    tokens, events = Tokens(parser.file), parser.events
    kinds = tokens.kinds
    for event, text in events:
        if event == "end_map":
            break
        _, number = next(events)
        if type(number) is not int or number < 0:
            raise parser.file.damaged(f"the id of {text!r:.80} is no whole number from 0 up")
        if number == len(kinds):
            tokens.append(text.encode())
        elif number > len(kinds) or kinds[number] == Kind.UNUSED:
            tokens.put(number, text.encode())
        else:
            raise parser.file.damaged(f"two of its tokens have the id {number}")
    return tokens


def _merges(parser: Parser) -> Iterator[bytes]:
    """Yield each merge as its two halves with a space between, as older files have them."""
    events = parser.events
    for count, (event, merge) in enumerate(events):
        if event == "end_array":
            return
        if event == "start_array":
            merge = next(events)[1] + " " + next(events)[1]
            if next(events)[0] != "end_array":
                raise parser.file.damaged(f"its merge {merge!r:.80} has more than two parts")
        if count == MOST_MERGES:
            limits.check_limit(parser.file, "merges or more", count + 1, MOST_MERGES)
        # No space is left in a text by the time of merging, so a half with one is never met.
        if merge.count(" ") < 2:
            yield merge.encode()


def added_token(number: int | None, entry: Step) -> Added:
    is_number = number is None or (type(number) is int and number >= 0)
    if not is_number or type(entry["content"]) is not str:
        raise TypeError
    is_special, strips_after = (bool(entry.get(key)) for key in ("special", "rstrip"))
    minds_neighbours = any(map(entry.get, ("lstrip", "single_word")))
    return Added(number, entry["content"], is_special, strips_after, minds_neighbours)


def _vocabulary(file: File, document: Step) -> Vocabulary:
    model = document["model"]
    if (kind := model.get("type", "BPE" if "merges" in model else "WordPiece")) != "BPE":
        raise unknown(file, f"a model of the type {kind!r:.40}")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise unknown(file, f"the {key} {model[key]!r:.40}")
    tokens, merges, added = model["vocab"], model["merges"], document.get(_ADDED, [])
    if not isinstance(tokens, Tokens):
        raise TypeError
    index, around = Index(tokens), _around(file, document.get("post_processor"))
    _score(file, tokens, index, merges)

    steps = pre_tokenizers.steps_of(document.get("pre_tokenizer"))
    if not model.get("byte_fallback") or any(each["type"] == "ByteLevel" for each in steps):
        pre_tokenizer = pre_tokenizers.recognise(file, document)
        return Vocabulary(tokens, index, pre_tokenizer, merges, added=added, around=around)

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
    """Score each token by its earliest merge, since SentencePiece makes the highest first."""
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
        case [{"type": "TemplateProcessing", "single": single, "special_tokens": special}]:
            [middle] = (place for place, item in enumerate(single) if "Sequence" in item)
            before, after = (
                [int(each) for item in side for each in special[item["SpecialToken"]["id"]]["ids"]]
                for side in (single[:middle], single[middle + 1 :])
            )
            return before, after
    raise unknown(file, f"the post_processor {json.dumps(processor):.300}")

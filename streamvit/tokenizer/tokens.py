"""Tokens in a few flat arrays. As Python's objects, Gemma's would take 290 MiB."""

from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from streamvit.errors import DamagedError, Error, ExternalError
from streamvit.io import limits
from streamvit.sizes import MIB

MOST_TOKENS = 1_000_000
MOST_MERGES = 2_000_000
MOST_TOKEN_BYTES = 1024
MOST_TEXT_BYTES = 32 * MIB  # Of all tokens.

SPACE = "▁"  # As SentencePiece writes it.
NEVER_MERGED = -1e9  # The score of a token that no merge makes.
# The special tokens, by their names in GGUF and in transformers.
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

_Member = TypeVar("_Member")


class Kind(IntEnum):
    """The kind of a token. SentencePiece and GGUF number them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)  # Found in a text before it is split.


class Tokens:
    """The text, kind and score of each token, by id. A gap is an unused `[PAD<id>]`."""

    def __init__(self, source: object) -> None:
        self.source = source
        self.kinds = bytearray()
        self.scores = array("f")
        self._text = bytearray()
        self._starts, self._ends = array("I"), array("I")

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, number: int) -> bytes:
        return bytes(self._text[self._starts[number] : self._ends[number]])

    def __iter__(self) -> Iterator[bytes]:
        text = self._text
        return (bytes(text[start:end]) for start, end in zip(self._starts, self._ends, strict=True))

    def append(self, text: bytes, kind: int = Kind.NORMAL, score: float = NEVER_MERGED) -> None:
        limits.check_limit(self.source, "tokens or more", len(self.kinds) + 1, MOST_TOKENS)
        self._starts.append(len(self._text))
        self._ends.append(self._store(text))
        self.kinds.append(kind)
        self.scores.append(score)

    def put(self, number: int, text: bytes, kind: int = Kind.NORMAL) -> None:
        self.pad_to(number + 1)
        self._starts[number] = len(self._text)
        self._ends[number] = self._store(text)
        self.kinds[number] = kind

    def pad_to(self, count: int) -> None:
        limits.check_limit(self.source, "tokens", count, MOST_TOKENS)
        for number in range(len(self), count):
            self.append(b"[PAD%d]" % number, Kind.UNUSED)

    def cut_to(self, count: int) -> None:
        del self._starts[count:], self._ends[count:], self.kinds[count:], self.scores[count:]

    def _store(self, text: bytes) -> int:
        self._text += text
        end = len(self._text)
        if len(text) > MOST_TOKEN_BYTES or end > MOST_TEXT_BYTES:
            limits.check_limit(self.source, "bytes in a token", len(text), MOST_TOKEN_BYTES)
            limits.check_limit(self.source, "bytes of tokens or more", end, MOST_TEXT_BYTES)
        return end


class Index:
    """Finds ids by a 64-bit hash of their text. Two of a million agree once in 37 million runs."""

    def __init__(self, tokens: Tokens) -> None:
        hashes = np.fromiter(map(hash, tokens), np.int64, len(tokens))
        self._ids = np.argsort(hashes).astype(np.int32)
        hashes.sort()
        self._hashes = hashes
        if not len(tokens):
            raise DamagedError(f"{tokens.source} has no tokens. Save the tokenizer again.")
        for number in self._ids[:-1][hashes[1:] == hashes[:-1]][:1]:
            raise DamagedError(
                f"{tokens.source} has the token {tokens[number].decode(errors='replace')!r:.80} "
                "twice, which llama.cpp cannot load. Give one of them another text."
            )

    def __len__(self) -> int:
        return len(self._ids)

    def find(self, texts: Iterable[bytes]) -> NDArray[np.int32]:
        """Look up the ids of these texts, with -1 for each that is no token."""
        hashes = np.fromiter(map(hash, texts), np.int64)
        places = self._hashes.searchsorted(hashes).clip(max=len(self._ids) - 1)
        return np.where(self._hashes[places] == hashes, self._ids[places], np.int32(-1))


def numbered(texts: Iterable[bytes]) -> Iterator[tuple[str, int]]:
    return ((text.decode(errors="replace"), number) for number, text in enumerate(texts))


def batches(members: Iterable[_Member]) -> Iterator[list[_Member]]:
    members = iter(members)
    while batch := list(islice(members, 2048)):
        yield batch


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Refuse JSON as damaged if the block meets a missing value, or one of the wrong type."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise DamagedError(
            f"{source} lacks a value that a tokenizer needs, or has one of the wrong type. "
            "Download the tokenizer again, or save it again with transformers."
        ) from None


@contextmanager
def unless_damaged() -> Iterator[None]:
    """Give up at a file that no loader could read either, since a job may do without it."""
    try:
        with reading("A file"):
            yield
    except ExternalError:
        raise
    except Error:
        return

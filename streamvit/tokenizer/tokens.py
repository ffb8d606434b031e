"""A vocabulary in a few flat arrays. As Python's objects, Gemma's would take 290 MiB."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from itertools import islice
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamvit.errors import DamagedError, Error, ExternalError
from streamvit.formats.gguf import Items, Metadata
from streamvit.io import limits
from streamvit.sizes import MIB

MOST_TOKENS = 1_000_000
MOST_MERGES = 2_000_000
MOST_TOKEN_BYTES = 1024
MOST_TEXT_BYTES = 32 * MIB  # Of all tokens.

KEY = "tokenizer.ggml."
SPACE = "▁"  # As SentencePiece writes it.
NEVER_MERGED = -1e9  # The score of a token that no merge makes.
# The special tokens, by their names in GGUF and in transformers.
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

Step = Mapping[str, Any]  # Of a normalizer, a pre-tokenizer or the like, as tokenizer.json has it.
SpacePrefix = Literal["always", "first", "never"]
_Member = TypeVar("_Member")


class Algorithm(StrEnum):
    """How a text becomes tokens. The values are GGUF's."""

    BYTE_LEVEL = "gpt2"  # BPE, by a list of merges.
    SENTENCEPIECE = "llama"  # BPE, by the scores of the tokens.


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


@dataclass(frozen=True, slots=True)
class Added:
    """A token that is found in the text before the rest is split."""

    number: int | None  # As its file gives it.
    text: str
    is_special: bool
    strips_after: bool = False  # It takes up the white space that follows it.
    minds_neighbours: bool = False  # It takes up that before it, or must be a whole word.
    is_named: bool = False  # A config names it, which makes it special too.


@dataclass(frozen=True)
class PreTokenizer:
    """How a text is cut before its pieces are merged."""

    name: str  # llama.cpp's.
    steps: Sequence[Step]
    ignores_merges: bool = False  # A piece that is a token is taken whole.
    adds_bos: bool = False  # Where a GGUF does not say.
    is_by_case: bool = False
    normalizer: Step | None = None  # That its models have in transformers.


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's tokens and rules, be they from tokenizer.json, tokenizer.model or a GGUF."""

    algorithm: Algorithm
    tokens: Tokens
    index: Index  # Of those that the file itself numbers, which come first.
    pre_tokenizer: PreTokenizer | None = None
    merges: Items | None = None
    # Which pieces of a text between its added tokens get a space before them.
    space_prefix: SpacePrefix = "never"
    added: Iterable[Added] = ()  # A GGUF's can be gone through only once.
    # The ids that go before and after every text, if the file says.
    around: tuple[Sequence[int], Sequence[int]] | None = None
    ids: Mapping[str, int] = field(default_factory=dict)  # Those that the added tokens really get.
    roles: Mapping[str, int] = field(default_factory=dict)  # The ids of the ROLES that are named.


def id_in(metadata: Metadata, role: str) -> int | None:
    """Find the id that a GGUF gives a special token such as "eos", if its vocabulary has it."""
    number, tokens = metadata.get(f"{KEY}{role}_token_id"), metadata.get(f"{KEY}tokens")
    if isinstance(number, int | np.integer) and isinstance(tokens, Items):
        return int(number) if 0 <= number < tokens.count else None
    return None


def numbered(texts: Iterable[bytes]) -> Iterator[tuple[str, int]]:
    return ((text.decode(errors="replace"), number) for number, text in enumerate(texts))


def batches(members: Iterable[_Member]) -> Iterator[list[_Member]]:
    members = iter(members)
    while batch := list(islice(members, 2048)):
        yield batch


class NoEqualError(Error):
    """A tokenizer is whole, but of a kind that a `Vocabulary` cannot hold."""


def unknown(source: object, what: str) -> Error:
    return NoEqualError(f"{source} has {what}, for which streamvit knows no equal in llama.cpp.")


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

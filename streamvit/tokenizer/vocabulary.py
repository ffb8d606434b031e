"""A tokenizer's tokens and rules, in the one form that every reader gives."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from streamvit.errors import Error
from streamvit.formats.gguf import Items
from streamvit.tokenizer.tokens import Index, Tokens

Step = Mapping[str, Any]  # Of a normalizer, a pre-tokenizer or the like, as tokenizer.json has it.
SpacePrefix = Literal["always", "first", "never"]


class Algorithm(StrEnum):
    """How a text becomes tokens. The values are GGUF's."""

    BYTE_LEVEL = "gpt2"  # BPE, by a list of merges.
    SENTENCEPIECE = "llama"  # BPE, by the scores of the tokens.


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
    """What tokenizer.json, tokenizer.model or a GGUF says."""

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

    @property
    def algorithm(self) -> Algorithm:
        return Algorithm.BYTE_LEVEL if self.pre_tokenizer else Algorithm.SENTENCEPIECE


class NoEqualError(Error):
    """A tokenizer is whole, but of a kind that a `Vocabulary` cannot hold."""


def unknown(source: object, what: str) -> Error:
    return NoEqualError(f"{source} has {what}, for which streamvit knows no equal in llama.cpp.")

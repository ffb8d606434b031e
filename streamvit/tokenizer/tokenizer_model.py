"""Read tokenizer.model, which is SentencePiece's protobuf."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO

from streamvit.errors import DamagedError
from streamvit.formats.common import protobuf
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.tokenizer.tokens import Index, Kind, Tokens
from streamvit.tokenizer.vocabulary import SpacePrefix, Vocabulary, unknown

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3  # Of a piece.
_ALGORITHM, _SPACE_IS_SUFFIX, _BYTE_FALLBACK, _BPE = 3, 24, 35, 2  # Of the trainer.
_RULES, _ADDS_PREFIX, _TRIMS_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5  # Of the normalizer.
_MOST_FIELDS = 100_000  # Beside the pieces.

_Message = dict[int, int | bytes]


def parse(file: File, needed: Iterable[int] = ()) -> tuple[Tokens, dict[int, _Message]]:
    """Read a model's pieces, and by their fields the settings of its trainer and normalizer."""
    tokens, others = Tokens(file), dict[int, _Message]()
    with suppress(protobuf.WireError, KeyError, ValueError):
        for field, message in _messages(file):
            if field == _PIECE:
                _append(tokens, message)
            else:
                others[field] = message
        if tokens and all(field in others for field in needed):
            return tokens, others
    raise DamagedError(
        f"{file} is no whole SentencePiece model. Download it again, or put the model's "
        "tokenizer.json beside it."
    )


def read(file: File) -> Vocabulary:
    tokens, others = parse(file, needed=(_TRAINER, _NORMALIZER))
    trainer, normalizer = others[_TRAINER], others[_NORMALIZER]
    faults = {
        "another algorithm than BPE": trainer.get(_ALGORITHM) != _BPE,
        "no tokens for single bytes": not trainer.get(_BYTE_FALLBACK),
        "its spaces at the ends of words": trainer.get(_SPACE_IS_SUFFIX),
        "a normalizer that replaces characters": normalizer.get(_RULES),
        "a normalizer that removes spaces": normalizer.get(_TRIMS_SPACES, True),
        "a normalizer that leaves spaces unmarked": not normalizer.get(_ESCAPES_SPACES, True),
    }
    for fault in filter(faults.get, faults):
        raise unknown(file, fault)
    prefix: SpacePrefix = "always" if normalizer.get(_ADDS_PREFIX, True) else "never"
    return Vocabulary(tokens, Index(tokens), space_prefix=prefix)


def _messages(file: File) -> Iterator[tuple[int, _Message]]:
    model = documents.load(FileBytes.whole(file))
    stream, others = BytesIO(model), limits.Tally(file, "settings", _MOST_FIELDS)
    for field, place in protobuf.fields(stream, range(len(model))):
        if not isinstance(place, range):
            raise ValueError
        message: _Message = {}
        for key, value in protobuf.fields(stream, place, with_floats=True):
            if field != _PIECE or key in message or key > _KIND:
                others.add(1)
            message[key] = model[value.start : value.stop] if isinstance(value, range) else value
        others.add(field != _PIECE)
        yield field, message


def _append(tokens: Tokens, piece: _Message) -> None:
    text, score, kind = piece[_TEXT], piece.get(_SCORE, bytes(4)), piece.get(_KIND, Kind.NORMAL)
    if not (isinstance(text, bytes) and isinstance(score, bytes) and len(score) == 4):
        raise ValueError
    if not (isinstance(kind, int) and Kind.NORMAL <= kind <= Kind.BYTE):
        raise ValueError
    tokens.append(text, kind, *struct.unpack("<f", score))

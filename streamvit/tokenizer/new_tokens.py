"""Add special tokens to a tokenizer of transformers.

They go into tokenizer_config.json, from which the library adds those that the vocabulary lacks.
It numbers them on from its last id, whatever that file says, so the last id must be found.
"""

from collections.abc import Iterator, Mapping
from io import BytesIO
from itertools import islice
from typing import Any

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import DamagedError
from streamvit.formats.common import protobuf
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes

_CONFIG, _ROLES, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens_decoder"
_PIECES, _FAST, _PLAIN = "tokenizer.model", "tokenizer.json", "vocab.json"
_MOST_PIECES = 300_000
_MOST_WITHOUT_ROWS = 64


def with_special_tokens(
    side: SideFiles, tokens: Mapping[str, str], rows: int
) -> tuple[dict[str, int], dict[str, Config]] | None:
    """Their ids, and the files to write. None without a tokenizer.

    `tokens` are by their roles, such as "pad_token". The model's tables have so many `rows`.
    """
    if not side.entries.keys() & {_PIECES, _FAST, _PLAIN}:
        return None
    try:
        config = _config(side)
        known = {each["content"]: int(number) for number, each in config[_ADDED].items()}
        # Added tokens that high follow the vocabulary, which may take much memory to parse.
        if _PIECES in side.entries or max(known.values(), default=0) < rows // 2:
            known = _vocabulary(side) | known
        count = max(known.values()) + 1
    except (protobuf.WireError, AttributeError, LookupError, TypeError, ValueError):
        raise DamagedError("Its files are damaged, or of an unknown kind.") from None
    if type(count) is not int or count > rows + _MOST_WITHOUT_ROWS:
        raise DamagedError(f"It has {count} tokens, and the model {rows}. Check that they match.")

    new = {each: count + n for n, each in enumerate(t for t in tokens.values() if t not in known)}
    added = {str(number): _token(each, is_special=True) for each, number in new.items()}
    named = {role: each for role, each in tokens.items() if role == "pad_token"}
    files: dict[str, Config] = {_CONFIG: config | named | {_ADDED: config[_ADDED] | added}}
    if _ROLES in side.entries:
        files[_ROLES] = {**side.document(_ROLES), **named}
    return {each: (known | new)[each] for each in tokens.values()}, files


def _token(content: str, *, is_special: bool) -> Config:
    return {"content": content, "normalized": not is_special, "special": is_special}


def _config(side: SideFiles) -> dict[str, Any]:
    """In the newer form. Once it lists added tokens, the older form's other files are not read."""
    config = dict(side.document(_CONFIG))
    if _ADDED in config:
        return config
    special = set()
    for role, given in side.document(_ROLES).items():
        named = [_typed(each) for each in (given if isinstance(given, list) else [given])]
        config[role] = named if isinstance(given, list) else named[0]
        special |= {each["content"] if isinstance(each, dict) else each for each in named}
    older = side.document("added_tokens.json").items()
    added = {str(number): _token(each, is_special=each in special) for each, number in older}
    for each in side.document(_FAST).get("added_tokens", ()):
        added[str(each["id"])] = {key: value for key, value in each.items() if key != "id"}
    return config | {_ADDED: added}


def _typed(token: Any) -> Any:
    return {"__type": "AddedToken", **token} if isinstance(token, dict) else token


def _vocabulary(side: SideFiles) -> dict[str, int]:
    if _PIECES in side.entries:
        file = File.at(side.entries[_PIECES])
        pieces = list(islice(_pieces(documents.load(FileBytes.whole(file))), _MOST_PIECES + 1))
        limits.check_limit(file, "tokens", len(pieces), _MOST_PIECES)
        return {piece: number for number, piece in enumerate(pieces)}
    return dict(side.document(_PLAIN) or side.document(_FAST)["model"]["vocab"])


def _pieces(model: bytes) -> Iterator[str]:
    """In a SentencePiece model, each field 1 is a piece, and starts with its text."""
    stream = BytesIO(model)
    for field, piece in protobuf.fields(stream, range(len(model))):
        if field == 1 and isinstance(piece, range):
            _, text = next(protobuf.fields(stream, piece), (0, 0))
            if not isinstance(text, range):
                raise protobuf.WireError(piece.start)
            yield model[text.start : text.stop].decode(errors="surrogateescape")

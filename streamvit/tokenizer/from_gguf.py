"""Read a vocabulary from a GGUF's keys, as llama.cpp's src/llama-vocab.cpp does."""

import numpy as np

from streamvit.errors import DamagedError
from streamvit.formats.gguf import Items, Metadata
from streamvit.tokenizer import pre_tokenizers, stripping
from streamvit.tokenizer.tokens import ADDED, ROLES, Index, Kind, Tokens
from streamvit.tokenizer.vocabulary import Added, Algorithm, NoEqualError, PreTokenizer, Vocabulary

KEY = "tokenizer.ggml."
SOURCE = "The GGUF's tokenizer"

_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}  # Where the GGUF does not say.


def read(metadata: Metadata) -> Vocabulary | None:
    keys = {key.removeprefix(KEY): each for key, each in metadata.items() if key.startswith(KEY)}
    if (model := keys.get("model", "none")) in ("none", "no_vocab"):
        return None
    if model not in list(Algorithm):
        raise NoEqualError(f"streamvit does not know the GGUF's kind of tokenizer, {model!r:.40}.")
    is_scored = model == Algorithm.SENTENCEPIECE
    pre_tokenizer = None if is_scored else _pre_tokenizer(str(keys.get("pre", "default")))
    tokens = _tokens(keys, is_scored=is_scored)

    stated = {role: n for role in ROLES if (n := id_in(metadata, role)) is not None}
    offers = _SENTENCEPIECE_ROLES | stated if is_scored else stated
    roles = {role: offers[role] for role in ROLES if offers.get(role, len(tokens)) < len(tokens)}
    usual = {"bos": pre_tokenizer.adds_bos if pre_tokenizer else True, "eos": False}
    before, after = (
        [roles[role]] if role in roles and keys.get(f"add_{role}_token", adds) is True else []
        for role, adds in usual.items()
    )
    strips = stripping.in_llama_cpp(metadata, tokens)
    added = (  # As a list, Gemma's would add to the peak of memory.
        Added(number, tokens[number].decode(), kind != Kind.USER_DEFINED, number in strips)
        for number, kind in enumerate(tokens.kinds)
        if kind in ADDED or number in strips
    )
    return Vocabulary(
        tokens,
        Index(tokens),
        pre_tokenizer,
        merges=None if is_scored else _array(keys, "merges"),
        space_prefix="always" if is_scored and keys.get("add_space_prefix", True) else "never",
        added=added,
        around=(before, after),
        roles=roles,
    )


def id_in(metadata: Metadata, role: str) -> int | None:
    """Find the id that a GGUF gives a special token such as "eos", if its vocabulary has it."""
    number, tokens = metadata.get(f"{KEY}{role}_token_id"), metadata.get(f"{KEY}tokens")
    if isinstance(number, int | np.integer) and isinstance(tokens, Items):
        return int(number) if 0 <= number < tokens.count else None
    return None


def _pre_tokenizer(name: str) -> PreTokenizer:
    if known := pre_tokenizers.BY_NAME.get(pre_tokenizers.ALIASES.get(name, name)):
        return known
    raise NoEqualError(f"streamvit does not know the GGUF's pre-tokenizer, {name!r:.40}.")


def _array(keys: Metadata, name: str, count: int | None = None) -> Items:
    """Take the array under this key, which must hold texts, or else `count` numbers."""
    items = keys.get(name)
    wants_texts = count is None
    if isinstance(items, Items) and items.are_texts == wants_texts and count in (None, items.count):
        return items
    raise DamagedError(f"The GGUF's {KEY}{name} is missing or damaged.")


def _tokens(keys: Metadata, *, is_scored: bool) -> Tokens:
    tokens, texts = Tokens(SOURCE), _array(keys, "tokens")
    for text in texts.texts():
        tokens.append(text)
    kinds = _array(keys, "token_type", texts.count).numbers()
    tokens.kinds[:] = kinds.astype(np.uint8).tobytes()
    if is_scored:
        np.frombuffer(tokens.scores, np.float32)[:] = _array(keys, "scores", texts.count).numbers()
    count = len(tokens)
    while count and tokens[count - 1] == b"[PAD%d]" % (count - 1):
        count -= 1
    tokens.cut_to(count)
    return tokens

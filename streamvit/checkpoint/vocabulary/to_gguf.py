"""Put a tokenizer's files together as GGUF's metadata."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.checkpoint.vocabulary import templates, tokenizer_json, tokenizer_model
from streamvit.checkpoint.vocabulary.tokens import (
    KEY,
    NEVER_MERGED,
    ROLES,
    SPACE,
    Added,
    Index,
    Kind,
    Tokens,
    Vocabulary,
    reading,
)
from streamvit.errors import DamagedError, Error, listing
from streamvit.formats.gguf import Items, Metadata, Value
from streamvit.io.files import File
from streamvit.ledger import Ledger

_CONFIG = "tokenizer_config.json"
_OTHER_FORMS = ("vocab.json", "vocab.txt", "tekken.json", "spiece.model", "sentencepiece.bpe.model")
# llama.cpp's converter takes these for special, whatever their files say.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
# llama.cpp stops at these by their spelling, and has two keys for others.
_STOPS = {
    *(b"<|eot_id|>", b"<|eom_id|>", b"<|end_of_text|>", b"<|im_end|>", b"<|end|>"),
    *(b"<|endoftext|>", b"<end_of_turn>"),
}
_FURTHER_STOPS = ("eot", "eom")


def for_gguf(side: SideFiles, rows: int, ledger: Ledger) -> Metadata:
    """The keys under `tokenizer.`, for a model whose embedding has so many rows."""
    if path := side.entries.get("tokenizer.json"):  # transformers prefers it too.
        vocabulary = tokenizer_json.read(File.at(path), ledger)
    elif path := side.entries.get("tokenizer.model"):
        vocabulary = tokenizer_model.read(File.at(path))
    elif f"{KEY}tokens" in side.metadata:
        return _passed_on(side.metadata, rows)
    elif others := listing(name for name in _OTHER_FORMS if name in side.entries):
        raise Error(
            f"The source has its tokenizer only as {others}, and a GGUF is made from "
            "tokenizer.json or tokenizer.model. Load it with transformers' AutoTokenizer, and "
            "write it into the same folder with save_pretrained."
        )
    else:
        ledger.warn(
            "The source has no tokenizer, so llama.cpp takes only token ids for this file. Give "
            "the model's folder with --config."
        )
        return {f"{KEY}model": "none"}
    with reading(f"The {_CONFIG} beside {path}, or a file that goes with it,"):
        return _metadata(vocabulary, side, rows, ledger)


def _passed_on(metadata: Metadata, rows: int) -> Metadata:
    keys = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    tokens = keys[f"{KEY}tokens"]
    if not isinstance(tokens, Items) or tokens.count != rows:
        raise DamagedError(
            f"The GGUF's tokenizer does not have one token for each of the model's {rows:,} rows. "
            "Give a folder with the right tokenizer with --config."
        )
    for key, value in keys.items():
        if isinstance(value, int) and not 0 <= value < 2**32:
            raise DamagedError(
                f"The GGUF's {key!r:.80} is {value}, which llama.cpp cannot load. Give a folder "
                "with the model's tokenizer with --config."
            )
    return keys


def _metadata(vocabulary: Vocabulary, side: SideFiles, rows: int, ledger: Ledger) -> Metadata:
    tokens, config = vocabulary.tokens, side.document(_CONFIG)
    added = _added_beside(side, config)
    if "added_tokens_decoder" not in config:  # The older form, whose other files then count.
        config = {**config, **side.document("special_tokens_map.json")}
    config = {key: each for key, each in config.items() if key != "added_tokens_decoder"}
    chat = templates.in_files(side)

    own = len(tokens)
    numbers = _add(vocabulary, [*vocabulary.added, *added], ledger)
    roles = _roles(vocabulary, numbers, config, side.config)
    flags = _flags(vocabulary, roles, config, ledger)
    if len(tokens) > rows:
        needed = [roles.get("bos", 0), roles.get("eos", 0), own - 1]
        _cut(tokens, rows, max(needed), chat.values(), ledger)
    roles = {role: number for role, number in roles.items() if number < rows}
    roles |= _further_stops(tokens, roles, side, ledger)
    tokens.pad_to(rows)

    keys: dict[str, Value] = {
        "model": "gpt2" if vocabulary.splitter else "llama",
        "pre": vocabulary.splitter or "default",
    }
    if vocabulary.merges:
        keys["merges"] = vocabulary.merges
    else:
        _unmark_spaces(tokens)
        keys["scores"] = Items.of_numbers(np.frombuffer(tokens.scores, np.float32))
        keys["add_space_prefix"] = _has_space_prefix(vocabulary, config, ledger)
    Index(tokens)  # An added or renamed token may have become the twin of another.
    keys["tokens"] = Items.of_texts(tokens)
    keys["token_type"] = Items.of_numbers(np.frombuffer(tokens.kinds, np.uint8).astype(np.int32))
    keys |= {f"{role}_token_id": number for role, number in roles.items()} | flags
    return {KEY + key: value for key, value in keys.items()} | {**templates.as_metadata(chat)}


def _added_beside(side: SideFiles, config: Config) -> list[Added]:
    if "added_tokens_decoder" in config:
        entries = config["added_tokens_decoder"].items()
        return [tokenizer_json.added_token(int(number), each) for number, each in entries]
    if "tokenizer.json" in side.entries:  # It has the same, and says which are special.
        return []
    older = side.document("added_tokens.json").items()
    return [tokenizer_json.added_token(number, {"content": text}) for text, number in older]


def _add(vocabulary: Vocabulary, given: Iterable[Added], ledger: Ledger) -> dict[str, int]:
    """Their ids. As in transformers, a new one takes the next id, whatever its file says."""
    tokens, numbers = vocabulary.tokens, {}
    added = sorted({each.text: each for each in given}.values(), key=lambda each: each.number or 0)
    known = vocabulary.index.find(each.text.encode() for each in added).tolist()
    for each, number in zip(added, known, strict=True):
        numbers[each.text] = number = len(tokens) if number < 0 else number
        kind = Kind.USER_DEFINED
        if each.is_special or _LOOKS_SPECIAL.fullmatch(each.text):
            kind = Kind.CONTROL
        if number == len(tokens):
            tokens.append(each.text.encode(), kind)
        elif SPACE in each.text and tokens.scores[number] > NEVER_MERGED and vocabulary.around:
            continue  # Gemma's runs of spaces. transformers makes them by merges, and so must we.
        elif tokens.kinds[number] not in (Kind.UNKNOWN, Kind.CONTROL):
            tokens.kinds[number] = kind
    if moved := listing(each.text for each in added if numbers[each.text] != each.number):
        ledger.warn(
            f"The tokenizer's files give {moved} ids that do not follow from its vocabulary. The "
            "GGUF numbers them as transformers does."
        )
    if greedy := listing(each.text for each in added if each.minds_neighbours or each.strips_after):
        ledger.note(
            f"llama.cpp ignores lstrip, rstrip and single_word of {greedy}, so the text beside "
            "them may get other ids."
        )
    return numbers


def _roles(
    vocabulary: Vocabulary, added: Mapping[str, int], config: Config, model: Config
) -> dict[str, int]:
    """By GGUF's names. A token that the tokenizer names beats an id in the model's config."""
    tokens = vocabulary.tokens

    def special(token: Any) -> list[int]:
        text = token["content"] if isinstance(token, dict) else token
        number = added.get(text, int(vocabulary.index.find([text.encode()])[0]))
        if number >= 0 and tokens.kinds[number] != Kind.UNKNOWN:
            tokens.kinds[number] = Kind.CONTROL
        return [number]

    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = config.get(key) or []
        for token in listed.values() if isinstance(listed, dict) else listed:
            special(token)
    before, after = vocabulary.around or ([], [])
    roles = {}
    for role, name in ROLES.items():
        offers = [
            *(special(config[name]) if config.get(name) else []),
            *{"bos": before, "eos": after}.get(role, []),
            *_ids(model, f"{name}_id"),
        ]
        if fitting := [number for number in offers if 0 <= number < len(tokens)]:
            roles[role] = fitting[0]
    return roles


def _ids(config: Config, key: str) -> Iterator[int]:
    for each in (config, config.get("text_config") or {}):
        given = each.get(key)
        yield from (n for n in (given if isinstance(given, list) else [given]) if type(n) is int)


def _flags(
    vocabulary: Vocabulary, roles: Mapping[str, int], config: Config, ledger: Ledger
) -> dict[str, bool]:
    """With a tokenizer.json, transformers goes by its post-processor alone."""
    flags = {}
    for place, role in enumerate(("bos", "eos")):
        key = f"add_{role}_token"
        if vocabulary.around is None:
            flags[key] = bool(config.get(key, role == "bos")) and role in roles
            continue
        wanted = vocabulary.around[place]
        flags[key] = bool(wanted) and wanted[0] == roles.get(role)
        if len(wanted) > flags[key]:
            ledger.warn(
                f"The tokenizer adds the ids {wanted[:5]} to each text, and llama.cpp can add only "
                f"the {role} token there."
            )
        elif config.get(key) not in (None, flags[key]):
            ledger.note(
                f"tokenizer.json contradicts the {key} of {_CONFIG}. As transformers does, the "
                "GGUF follows tokenizer.json."
            )
    return flags


def _cut(tokens: Tokens, rows: int, needed: int, chat: Iterable[str], ledger: Ledger) -> None:
    """Gemma 3 1B has the image token of its larger siblings, and no row for it."""
    extra, used = range(rows, len(tokens)), "\n".join(chat).encode()
    if needed >= rows or any(tokens.kinds[n] != Kind.CONTROL or tokens[n] in used for n in extra):
        raise DamagedError(
            f"{tokens.source} has {len(tokens):,} tokens, and the model's embedding only {rows:,} "
            "rows. Check that they belong together, and that the embedding was resized."
        )
    names = listing(tokens[number].decode() for number in extra)
    ledger.note(f"The GGUF leaves out the special {names}, for which the model has no row.")
    tokens.cut_to(rows)


def _further_stops(
    tokens: Tokens, roles: Mapping[str, int], side: SideFiles, ledger: Ledger
) -> dict[str, int]:
    generation = side.document("generation_config.json")
    if "eos" not in roles:
        ledger.warn(
            "Nothing names the token that ends a text, so llama.cpp will stop at a default of its "
            f"own. Give it as eos_token in {_CONFIG}."
        )
    stops = [
        number
        for number in dict.fromkeys(_ids(generation, "eos_token_id"))
        if 0 <= number < len(tokens) and number != roles.get("eos") and tokens[number] not in _STOPS
        if tokens.kinds[number] in (Kind.CONTROL, Kind.USER_DEFINED)
    ]
    if lost := stops[len(_FURTHER_STOPS) :]:
        ledger.note(f"llama.cpp will not stop at the ids {lost[:5]} of generation_config.json.")
    return dict(zip(_FURTHER_STOPS, stops, strict=False))


def _unmark_spaces(tokens: Tokens) -> None:
    """llama.cpp seeks user-defined tokens in the plain text, and prints them as they stand."""
    for number in np.flatnonzero(
        np.frombuffer(tokens.kinds, np.uint8) == Kind.USER_DEFINED
    ).tolist():
        tokens.put(number, tokens[number].replace(SPACE.encode(), b" "), Kind.USER_DEFINED)


def _has_space_prefix(vocabulary: Vocabulary, config: Config, ledger: Ledger) -> bool:
    has_prefix = vocabulary.has_space_prefix
    # This class of transformers builds its own pre-tokenizer.
    is_llamas = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llamas and config.get("add_prefix_space") is not None:
        has_prefix = bool(config["add_prefix_space"])
    if has_prefix:
        ledger.note(
            "llama.cpp puts a space before the text and after each added token. transformers may "
            "leave it out after such a token, or where the text has a space already."
        )
    return has_prefix

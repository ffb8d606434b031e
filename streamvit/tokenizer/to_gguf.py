"""Put a tokenizer's files together as GGUF's metadata."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import DamagedError, listing
from streamvit.formats.gguf import Items, Metadata, Value
from streamvit.io.files import File
from streamvit.ledger import Ledger
from streamvit.tokenizer import (
    special,
    stops,
    stripping,
    templates,
    tokenizer_json,
    tokenizer_model,
)
from streamvit.tokenizer.special import CONFIG
from streamvit.tokenizer.stripping import NAME
from streamvit.tokenizer.tokens import (
    KEY,
    NEVER_MERGED,
    ROLES,
    SPACE,
    Added,
    Index,
    Kind,
    NoEqualError,
    Tokens,
    Vocabulary,
    reading,
)

# llama.cpp's converter takes these for special, whatever their files say.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
_OF_SENTENCEPIECE = {"bos": b"<s>", "eos": b"</s>"}  # Where no config names them.
_ONLY_IDS: Metadata = {f"{KEY}model": "none"}


def for_gguf(side: SideFiles, rows: int, ledger: Ledger, *, embeds: bool = False) -> Metadata:
    """The keys under `tokenizer.`, and the name that goes with them.

    The model's embedding has so many `rows`. One that `embeds` texts is not for generating.
    """
    with reading("The tokenizer's config, or a file that goes with it,"):
        own = templates.in_files(side)
        if name := special.vocabulary_file(side):
            chat = own or templates.in_metadata(side.metadata)
            keys = _from_files(name, side, rows, "\n".join(chat.values()).encode(), embeds, ledger)
        else:
            chat, keys = own, _passed_on(side.metadata, rows, ledger)
    if chat:
        keys = {key: each for key, each in keys.items() if not key.startswith(templates.KEY)}
    further = stops.further_keys(keys, stops.stop_ids(side), ledger)
    return {**keys, **further, **templates.as_metadata(chat)}


def _passed_on(metadata: Metadata, rows: int, ledger: Ledger) -> Metadata:
    keys = {k: each for k, each in metadata.items() if k.startswith("tokenizer.") or k == NAME}
    if (tokens := keys.get(f"{KEY}tokens")) is None:
        ledger.warn(
            "The source has no tokenizer, so llama.cpp takes only token ids for this file. Give "
            "the model's folder with --config."
        )
        return {**keys, **_ONLY_IDS}
    if not isinstance(tokens, Items) or tokens.count != rows:
        raise DamagedError(
            f"The GGUF's tokenizer does not have one token for each of the model's {rows:,} rows. "
            "Give a folder with the right tokenizer with --config."
        )
    return keys


def _from_files(
    name: str, side: SideFiles, rows: int, chat: bytes, embeds: bool, ledger: Ledger
) -> Metadata:
    try:
        vocabulary = _read(name, File.at(side.entries[name]), ledger)
    except NoEqualError as error:
        ledger.doubt("no-tokenizer", f"{error} As it is, the GGUF would take only token ids.")
        return {**_ONLY_IDS, **({NAME: side.metadata[NAME]} if NAME in side.metadata else {})}
    with reading(f"The {CONFIG} beside {side.entries[name]}, or a file that goes with it,"):
        return _metadata(vocabulary, side, rows, chat, embeds, ledger)


def _read(name: str, file: File, ledger: Ledger) -> Vocabulary:
    if name == "tokenizer.json":
        return tokenizer_json.read(file, ledger)
    if name == "tokenizer.model":
        return tokenizer_model.read(file)
    raise NoEqualError(
        f"The source has its tokenizer only as {name}, and a GGUF is made from tokenizer.json or "
        "tokenizer.model. Load it with transformers' AutoTokenizer, and write it into the same "
        "folder with save_pretrained."
    )


def _metadata(
    vocabulary: Vocabulary, side: SideFiles, rows: int, chat: bytes, embeds: bool, ledger: Ledger
) -> Metadata:
    tokens, config = vocabulary.tokens, special.settings(side)
    own, named = len(tokens), special.named(config)
    added = _in_order([*vocabulary.added, *special.listed(side, config)], named)
    numbers = _add(vocabulary, added, {each.text for each in named}, ledger)
    roles = _roles(vocabulary, numbers, side, config, chat, embeds)
    flags = _flags(vocabulary, roles, config, embeds, ledger)
    if len(tokens) > rows:
        _cut(tokens, rows, max(roles.get("bos", 0), roles.get("eos", 0), own - 1), chat, ledger)
    roles = {role: number for role, number in roles.items() if number < rows}
    if "eos" not in roles:
        ledger.doubt(
            "other-stops",
            "Nothing names the token that ends a text, so llama.cpp would stop at an ordinary one. "
            f"Give it as eos_token in {CONFIG}.",
        )
    strips = {n for each in added if each.strips_after and (n := numbers[each.text]) < rows}
    name = stripping.name_for(strips, tokens, chat, str(side.metadata.get(NAME, "")), ledger)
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
        keys["add_space_prefix"] = _has_space_prefix(vocabulary, config, bool(chat), ledger)
    Index(tokens)  # An added or renamed token may have become the twin of another.
    keys["tokens"] = Items.of_texts(tokens)
    keys["token_type"] = Items.of_numbers(np.frombuffer(tokens.kinds, np.uint8).astype(np.int32))
    keys |= {f"{role}_token_id": number for role, number in roles.items()} | flags
    return {KEY + key: value for key, value in keys.items()} | ({NAME: name} if name else {})


def _in_order(listed: Iterable[Added], named: Iterable[Added]) -> list[Added]:
    """Each added token once: first those that a file gives an id, and then those only named."""
    by_text = {each.text: each for each in listed}
    found = {each.text: each for each in sorted(by_text.values(), key=lambda it: it.number or 0)}
    for each in named:
        found.setdefault(each.text, each)
    return [*found.values()]


def _add(
    vocabulary: Vocabulary, added: Sequence[Added], named: set[str], ledger: Ledger
) -> dict[str, int]:
    """Put them among the tokens, and return their ids. The `named` ones are special.

    As in transformers, a new one takes the next id, whatever its file says.
    """
    tokens, numbers = vocabulary.tokens, {}
    known = vocabulary.index.find(each.text.encode() for each in added).tolist()
    for each, number in zip(added, known, strict=True):
        numbers[each.text] = number = len(tokens) if number < 0 else number
        kind = Kind.USER_DEFINED
        if each.is_special or each.text in named or _LOOKS_SPECIAL.fullmatch(each.text):
            kind = Kind.CONTROL
        is_merged = number < len(tokens) and tokens.scores[number] > NEVER_MERGED
        if number == len(tokens):
            tokens.append(each.text.encode(), kind)
        elif SPACE in each.text and is_merged and vocabulary.around and each.text not in named:
            continue  # Gemma's runs of spaces. transformers makes them by merges, and so must we.
        elif tokens.kinds[number] not in (Kind.UNKNOWN, Kind.CONTROL):
            tokens.kinds[number] = kind
    if moved := listing(it.text for it in added if it.number not in (None, numbers[it.text])):
        ledger.warn(
            f"The tokenizer's files give {moved} ids that do not follow from its vocabulary. The "
            "GGUF numbers them as transformers does."
        )
    if greedy := listing(each.text for each in added if each.minds_neighbours):
        ledger.warn(
            f"llama.cpp ignores the lstrip and single_word of {greedy}, so the text beside them "
            "may get other ids."
        )
    return numbers


def _roles(
    vocabulary: Vocabulary,
    added: Mapping[str, int],
    side: SideFiles,
    config: Config,
    chat: bytes,
    embeds: bool,
) -> dict[str, int]:
    """The special tokens' ids, by GGUF's names. Each is the first that something offers."""
    tokens, (before, after) = vocabulary.tokens, vocabulary.around or ([], [])

    def offers(role: str) -> Iterator[int]:
        name, around = ROLES[role], {"bos": before, "eos": after}.get(role, [])
        # llama.cpp can put only these two around a text, and fills them into templates too.
        if name.encode() not in chat and (role == "bos" or embeds):
            yield from around
        if config.get(name):
            yield added[special.text_of(config[name])]
        yield from around
        yield from stops.in_generate(side) if role == "eos" else ()
        yield from stops.ids_in(side.config, f"{name}_id")
        if role in _OF_SENTENCEPIECE and not vocabulary.splitter:
            yield int(vocabulary.index.find([_OF_SENTENCEPIECE[role]])[0])
        if role == "eos":
            yield from (n for n, text in enumerate(tokens) if stops.is_spelled_as_one(text))

    fitting = {role: (n for n in offers(role) if 0 <= n < len(tokens)) for role in ROLES}
    return {role: number for role in ROLES for number in islice(fitting[role], 1)}


def _flags(
    vocabulary: Vocabulary, roles: Mapping[str, int], config: Config, embeds: bool, ledger: Ledger
) -> dict[str, bool]:
    """Whether llama.cpp puts the bos token before each text, and the eos token after it."""
    flags = {}
    for place, role in enumerate(("bos", "eos")):
        key, token = f"add_{role}_token", [roles[role]] if role in roles else []
        # With a tokenizer.json, transformers goes by its post-processor alone.
        usual = token if config.get(key, role == "bos") else []
        wanted = vocabulary.around[place] if vocabulary.around else usual
        flags[key] = bool(wanted) and wanted[:1] == token
        if wanted and role == "eos" and not embeds:
            flags[key] = False
            ledger.note(
                "The tokenizer ends each text with a token, as for training. The GGUF does not, "
                "since llama.cpp could not generate with that."
            )
        elif len(wanted) > flags[key]:
            ledger.doubt(
                "other-token-ids",
                f"The tokenizer adds the ids {wanted[:5]} to each text, and llama.cpp can add only "
                f"the {role} token there.",
            )
        elif config.get(key) not in (None, flags[key]) and vocabulary.around:
            ledger.note(
                f"tokenizer.json contradicts the {key} of {CONFIG}. As transformers does, the "
                "GGUF follows tokenizer.json."
            )
    return flags


def _cut(tokens: Tokens, rows: int, needed: int, chat: bytes, ledger: Ledger) -> None:
    """Gemma 3 1B has the image token of its larger siblings, and no row for it."""
    extra = range(rows, len(tokens))
    if needed >= rows or any(tokens.kinds[n] != Kind.CONTROL or tokens[n] in chat for n in extra):
        raise DamagedError(
            f"{tokens.source} has {len(tokens):,} tokens, and the model's embedding only {rows:,} "
            "rows. Check that they belong together, and that the embedding was resized."
        )
    names = listing(tokens[number].decode() for number in extra)
    ledger.note(f"The GGUF leaves out the special {names}, for which the model has no row.")
    tokens.cut_to(rows)


def _unmark_spaces(tokens: Tokens) -> None:
    """llama.cpp seeks user-defined tokens in the plain text, and prints them as they stand."""
    for number in np.flatnonzero(
        np.frombuffer(tokens.kinds, np.uint8) == Kind.USER_DEFINED
    ).tolist():
        tokens.put(number, tokens[number].replace(SPACE.encode(), b" "), Kind.USER_DEFINED)


def _has_space_prefix(
    vocabulary: Vocabulary, config: Config, is_for_chats: bool, ledger: Ledger
) -> bool:
    prefix = vocabulary.space_prefix
    # This class of transformers builds its own pre-tokenizer.
    is_llamas = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llamas and config.get("add_prefix_space") is not None:
        has_prefix = bool(config["add_prefix_space"])
    else:
        has_prefix = prefix != "never"
    if has_prefix and prefix == "first" and is_for_chats:
        ledger.warn(
            "llama.cpp puts a space after each added token, and this tokenizer only before the "
            "text. So the first word of each turn of a chat gets other ids, with any GGUF."
        )
    elif has_prefix:
        ledger.note(
            "llama.cpp puts a space before the text and after each added token. transformers may "
            "leave it out after such a token, or where the text has a space already."
        )
    return has_prefix

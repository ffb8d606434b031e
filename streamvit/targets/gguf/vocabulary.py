"""Write a tokenizer as a GGUF's keys, and say where llama.cpp would give other ids with them."""

import re
from collections.abc import Iterator, Mapping, Set
from itertools import islice

import numpy as np

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import DamagedError, listing
from streamvit.formats.gguf import Items, Metadata, Value
from streamvit.ledger import Ledger
from streamvit.tokenizer import Tokenizer, added_tokens, pre_tokenizers, stops, stripping, templates
from streamvit.tokenizer.added_tokens import CONFIG
from streamvit.tokenizer.from_gguf import KEY, id_in
from streamvit.tokenizer.stripping import NAME
from streamvit.tokenizer.tokens import NEVER_MERGED, ROLES, SPACE, Index, Kind, Tokens, reading
from streamvit.tokenizer.vocabulary import Algorithm, NoEqualError, PreTokenizer, Vocabulary

# llama.cpp's conversion/base.py takes these for special, whatever their files say.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
_OF_SENTENCEPIECE = {"bos": b"<s>", "eos": b"</s>"}  # Where no config names them.
_ONLY_IDS: Metadata = {f"{KEY}model": "none"}
# Free for any stop token. llama.cpp itself puts the second at the end of a turn, so it comes last.
_SPARE_ROLES = ("eom", "eot")


def keys_of(side: SideFiles, rows: int, ledger: Ledger, *, embeds: bool = False) -> Metadata:
    """Make the keys under `tokenizer.`, and the name that goes with them.

    The model's embedding has so many `rows`. One that `embeds` texts is not for generating.
    """
    tokenizer = Tokenizer(side)
    with reading("The tokenizer's config, or a file that goes with it,"):
        chat = templates.in_files(side)
        if tokenizer.file:
            chat = chat or templates.in_metadata(side.metadata)
            keys = _from_files(tokenizer, rows, "\n".join(chat.values()).encode(), embeds, ledger)
        else:
            keys = _passed_on(side.metadata, rows, ledger)
    if chat:
        keys = {key: each for key, each in keys.items() if not key.startswith(templates.KEY)}
    return {**keys, **_stop_keys(keys, tokenizer.stop_ids, ledger), **templates.as_metadata(chat)}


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
    tokenizer: Tokenizer, rows: int, chat: bytes, embeds: bool, ledger: Ledger
) -> Metadata:
    side = tokenizer.side
    try:
        vocabulary = tokenizer.read_vocabulary()
    except NoEqualError as error:
        ledger.doubt("no-tokenizer", f"{error} As it is, the GGUF would take only token ids.")
        return {**_ONLY_IDS, **({NAME: side.metadata[NAME]} if NAME in side.metadata else {})}
    assert vocabulary  # It has a file.
    if vocabulary.pre_tokenizer:
        _note_departures(vocabulary.pre_tokenizer, ledger)
    _mark_added(vocabulary, ledger)
    tokens, config, own = vocabulary.tokens, added_tokens.settings(side), len(vocabulary.index)
    roles = _roles(vocabulary, side, chat, embeds)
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
    strips = {vocabulary.ids[each.text] for each in vocabulary.added if each.strips_after}
    strips = {number for number in strips if number < rows}
    name = stripping.name_for(strips, tokens, chat, str(side.metadata.get(NAME, "")), ledger)
    tokens.pad_to(rows)

    keys: dict[str, Value] = {"model": vocabulary.algorithm.value}
    keys["pre"] = vocabulary.pre_tokenizer.name if vocabulary.pre_tokenizer else "default"
    if vocabulary.merges:
        keys["merges"] = vocabulary.merges
    if vocabulary.algorithm is Algorithm.SENTENCEPIECE:
        _unmark_spaces(tokens)
        keys["scores"] = Items.of_numbers(np.frombuffer(tokens.scores, np.float32))
        keys["add_space_prefix"] = _has_space_prefix(vocabulary.space_prefix, bool(chat), ledger)
    Index(tokens)  # An added or renamed token may have become the twin of another.
    keys["tokens"] = Items.of_texts(tokens)
    keys["token_type"] = Items.of_numbers(np.frombuffer(tokens.kinds, np.uint8).astype(np.int32))
    keys |= {f"{role}_token_id": number for role, number in roles.items()} | flags
    return {KEY + key: value for key, value in keys.items()} | ({NAME: name} if name else {})


def _note_departures(pre_tokenizer: PreTokenizer, ledger: Ledger) -> None:
    name = pre_tokenizer.name
    if pre_tokenizer.normalizer:
        ledger.note(
            "llama.cpp does not compose accents (NFC) as this tokenizer does, so a letter with a "
            "separate accent gets other ids."
        )
    if pre_tokenizer.is_by_case:
        ledger.note(
            "llama.cpp cuts words by letter case only for A to Z, and cuts them at combining "
            "marks, so such words may get other ids."
        )
    if pre_tokenizer.ignores_merges != pre_tokenizers.BY_NAME[name].ignores_merges:
        ledger.warn(
            f"llama.cpp's {name} tokenizer has the opposite of this one's ignore_merges, so some "
            "words may get other ids."
        )


def _mark_added(vocabulary: Vocabulary, ledger: Ledger) -> None:
    """Give the added tokens the kinds by which llama.cpp finds them in a text."""
    tokens, added, ids = vocabulary.tokens, vocabulary.added, vocabulary.ids
    for each in added:
        is_merged = tokens.scores[number := ids[each.text]] > NEVER_MERGED
        if SPACE in each.text and is_merged and vocabulary.around and not each.is_named:
            continue  # Gemma's runs of spaces. transformers makes them by merges, and so must we.
        if tokens.kinds[number] not in (Kind.UNKNOWN, Kind.CONTROL):
            is_special = each.is_special or each.is_named or _LOOKS_SPECIAL.fullmatch(each.text)
            tokens.kinds[number] = Kind.CONTROL if is_special else Kind.USER_DEFINED
    if moved := listing(it.text for it in added if it.number not in (None, ids[it.text])):
        ledger.warn(
            f"The tokenizer's files give {moved} ids that do not follow from its vocabulary. The "
            "GGUF numbers them as transformers does."
        )
    if greedy := listing(each.text for each in added if each.minds_neighbours):
        ledger.warn(
            f"llama.cpp ignores the lstrip and single_word of {greedy}, so the text beside them "
            "may get other ids."
        )


def _roles(vocabulary: Vocabulary, side: SideFiles, chat: bytes, embeds: bool) -> dict[str, int]:
    """Choose the special tokens' ids, by GGUF's names. Each is the first that something offers."""
    tokens, (before, after) = vocabulary.tokens, vocabulary.around or ([], [])

    def offers(role: str) -> Iterator[int]:
        name, around = ROLES[role], {"bos": before, "eos": after}.get(role, [])
        # llama.cpp can put only these two around a text, and fills them into templates too.
        if name.encode() not in chat and (role == "bos" or embeds):
            yield from around
        yield vocabulary.roles.get(role, -1)
        yield from around
        yield from stops.in_generate(side) if role == "eos" else ()
        yield from stops.ids_in(side.config, f"{name}_id")
        if role in _OF_SENTENCEPIECE and vocabulary.algorithm is Algorithm.SENTENCEPIECE:
            yield int(vocabulary.index.find([_OF_SENTENCEPIECE[role]])[0])
        if role == "eos":
            yield from (n for n, text in enumerate(tokens) if stops.is_spelled_as_one(text))

    fitting = {role: (n for n in offers(role) if 0 <= n < len(tokens)) for role in ROLES}
    return {role: number for role in ROLES for number in islice(fitting[role], 1)}


def _flags(
    vocabulary: Vocabulary, roles: Mapping[str, int], config: Config, embeds: bool, ledger: Ledger
) -> dict[str, bool]:
    """Decide whether llama.cpp puts the bos token before each text, and the eos token after it."""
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
    """Leave out the unused special tokens that have no row, such as Gemma 3 1B's image token."""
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
    """Give user-defined tokens plain spaces, as llama.cpp seeks and prints them as they stand."""
    kinds = np.frombuffer(tokens.kinds, np.uint8)
    for number in np.flatnonzero(kinds == Kind.USER_DEFINED).tolist():
        tokens.put(number, tokens[number].replace(SPACE.encode(), b" "), Kind.USER_DEFINED)


def _has_space_prefix(prefix: str, is_for_chats: bool, ledger: Ledger) -> bool:
    if prefix == "first" and is_for_chats:
        ledger.warn(
            "llama.cpp puts a space after each added token, and this tokenizer only before the "
            "text. So the first word of each turn of a chat gets other ids, with any GGUF."
        )
    elif prefix != "never":
        ledger.note(
            "llama.cpp puts a space before the text and after each added token. transformers may "
            "leave it out after such a token, or where the text has a space already."
        )
    return prefix != "never"


def _stop_keys(keys: Metadata, wanted: Set[int], ledger: Ledger) -> Metadata:
    """Make the keys to add to a tokenizer's, for llama.cpp to stop at all the `wanted` ids."""
    tokens = keys.get(f"{KEY}tokens")
    count = tokens.count if isinstance(tokens, Items) else 0
    for number in (each for each in wanted if each >= count):
        ledger.omit("stop token", number, "the GGUF has no such token")
    if not (missing := sorted(n for n in wanted - stops.in_llama_cpp(keys) if n < count)):
        return {}
    spare = (f"{KEY}{role}_token_id" for role in _SPARE_ROLES if id_in(keys, role) is None)
    further = dict(zip(spare, missing, strict=False))
    if lost := sorted(set(missing) - stops.in_llama_cpp({**keys, **further})):
        for number in lost:
            ledger.omit("stop token", number, "a GGUF has no key left for it")
        ledger.doubt(
            "other-stops",
            f"llama.cpp would not stop at the ids {listing(map(str, lost))}, as the source does. A "
            "GGUF has keys for three stop tokens, beside those that llama.cpp knows by spelling.",
        )
    return further

"""The tokens that the files beside a vocabulary add to it or name, as transformers reads them.

That is `_from_pretrained` in its tokenization_utils_base.py. A token that the vocabulary lacks
takes the next id, whatever its file says.
"""

from collections.abc import Collection, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import DamagedError
from streamvit.io import documents, json_documents
from streamvit.io.files import File, FileBytes
from streamvit.tokenizer import tokenizer_json, tokenizer_model
from streamvit.tokenizer.tokens import ROLES, Kind, numbered, reading
from streamvit.tokenizer.vocabulary import Added, NoEqualError, Vocabulary

CONFIG, SPECIAL_MAP = "tokenizer_config.json", "special_tokens_map.json"
JSON, SENTENCEPIECE = "tokenizer.json", "tokenizer.model"
# The files that hold a vocabulary, in the order in which transformers prefers them.
VOCABULARIES = (
    *(JSON, SENTENCEPIECE, "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "tekken.json"),
)

_READERS = {JSON: tokenizer_json.read, SENTENCEPIECE: tokenizer_model.read}
_DECODER = "added_tokens_decoder"
_NAMED = [f"{each}_token" for each in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_MOST_WITHOUT_ROWS = 64


def vocabulary_file(side: SideFiles) -> str | None:
    """Name the file that has the tokens. A GGUF's own count only where there is none."""
    return next((name for name in VOCABULARIES if name in side.entries), None)


def settings(side: SideFiles) -> Config:
    """Read the tokenizer's config. Its older form has some in special_tokens_map.json."""
    config = side.document(CONFIG)
    return config if _DECODER in config else {**config, **side.document(SPECIAL_MAP)}


def vocabulary_in(name: str, side: SideFiles) -> Vocabulary:
    """Read a file's vocabulary, and add the tokens of the files beside it and their roles."""
    if name not in _READERS:
        raise NoEqualError(
            f"The source has its tokenizer only as {name}, and a GGUF is made from {JSON} or "
            f"{SENTENCEPIECE}. Load it with transformers' AutoTokenizer, and write it into the "
            "same folder with save_pretrained."
        )
    vocabulary = _READERS[name](File.at(side.entries[name]))
    with reading(f"The {CONFIG} beside {side.entries[name]}, or a file that goes with it,"):
        return _completed(vocabulary, side)


def _completed(vocabulary: Vocabulary, side: SideFiles) -> Vocabulary:
    config, tokens = settings(side), vocabulary.tokens
    listed = {each.text: each for each in (*vocabulary.added, *_listed(side, config))}
    added = {each.text: each for each in sorted(listed.values(), key=lambda it: it.number or 0)}
    for each in _named(config):
        added[each.text] = replace(added.get(each.text, each), is_named=True)
    found = vocabulary.index.find(text.encode() for text in added).tolist()
    known = {text: number for text, number in zip(added, found, strict=True) if number >= 0}
    ids = _numbered_on(added, known, len(tokens))
    for text in (text for text in added if text not in known):
        tokens.append(text.encode(), Kind.USER_DEFINED)
    roles = {role: ids[_text_of(config[key])] for role, key in ROLES.items() if config.get(key)}

    prefix, wanted = vocabulary.space_prefix, config.get("add_prefix_space")
    # This class of transformers builds its own pre-tokenizer.
    if str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and wanted is not None:
        prefix = "never" if not wanted else "first" if prefix == "first" else "always"
    return replace(vocabulary, added=[*added.values()], ids=ids, roles=roles, space_prefix=prefix)


def id_of(side: SideFiles, role: str) -> int | None:
    """Find the id of a special token such as "eos_token", in a tokenizer of any kind."""
    config = settings(side)
    if not config.get(role) or vocabulary_file(side) in (None, "tekken.json"):
        return None
    added = [each.text for each in (*_listed(side, config), *_named(config))]
    wanted = _text_of(config[role])
    return _look_up(side, [wanted], added)[0][wanted]


def with_special_tokens(
    side: SideFiles, tokens: Mapping[str, str], rows: int
) -> tuple[dict[str, int], dict[str, Config]] | None:
    """Add special tokens, and return their ids and the files to write. None without a tokenizer.

    `tokens` are by their roles, such as "pad_token". The model's tables have so many `rows`. The
    tokens go into tokenizer_config.json, from which transformers adds them to the vocabulary.
    """
    if not side.entries.keys() & {JSON, SENTENCEPIECE, "vocab.json"}:
        return None
    with reading("The tokenizer's config, or a file that goes with it,"):
        config, texts = _in_newer_form(side), tokens.values()
        listed = [each.text for each in _listed(side, config)]
        ids, known = _look_up(side, texts, [*listed, *texts])
    if (size := max(ids.values()) + 1) > rows + _MOST_WITHOUT_ROWS:
        raise DamagedError(
            f"It needs {size:,} rows, and the model has {rows:,}. Check that they belong together."
        )
    new = (text for text in texts if text not in known and text not in listed)
    added = config[_DECODER] | {str(ids[text]): _entry(text, is_special=True) for text in new}
    named = {role: text for role, text in tokens.items() if role == "pad_token"}
    files: dict[str, Config] = {CONFIG: config | named | {_DECODER: added}}
    if SPECIAL_MAP in side.entries:
        files[SPECIAL_MAP] = {**side.document(SPECIAL_MAP), **named}
    return ids, files


def _in_newer_form(side: SideFiles) -> dict[str, Any]:
    """Read the config with all added tokens in it, after which the older files are not read."""
    config = dict(side.document(CONFIG))
    if _DECODER in config:
        return config
    for role, given in side.document(SPECIAL_MAP).items():
        config[role] = [*map(_typed, given)] if isinstance(given, list) else _typed(given)
    special = {each.text for each in _named(side.document(SPECIAL_MAP))}
    older = side.document("added_tokens.json").items()
    added = {str(number): _entry(text, is_special=text in special) for text, number in older}
    if JSON in side.entries:
        for each in tokenizer_json.added_entries(File.at(side.entries[JSON])):
            added[str(each["id"])] = {key: value for key, value in each.items() if key != "id"}
    return config | {_DECODER: added}


def _entry(text: str, *, is_special: bool) -> Config:
    return {"content": text, "normalized": not is_special, "special": is_special}


def _typed(token: Any) -> Any:
    return {"__type": "AddedToken", **token} if isinstance(token, dict) else token


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _listed(side: SideFiles, config: Config) -> list[Added]:
    """List the added tokens that the files beside the vocabulary number, in that order."""
    if _DECODER not in config:  # A tokenizer.json has all that the older files have.
        config = {_DECODER: {}} if JSON in side.entries else _in_newer_form(side)
    entries = sorted(config[_DECODER].items(), key=lambda entry: int(entry[0]))
    return [tokenizer_json.added_token(int(number), each) for number, each in entries]


def _named(config: Config) -> list[Added]:
    """List the special tokens that a config names, in the order in which they are numbered."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    own = (key for key in config if key.endswith("_token") and isinstance(config[key], str | dict))
    tokens = [config.get(key) for key in dict.fromkeys([*_NAMED, *own])]
    tokens += extra.values() if isinstance(extra, dict) else extra
    entries = (each if isinstance(each, dict) else {"content": each} for each in tokens if each)
    return [tokenizer_json.added_token(None, {**each, "special": True}) for each in entries]


def _numbered_on(added: Iterable[str], known: Mapping[str, int], size: int) -> dict[str, int]:
    """Give each added token the id that the vocabulary has for it, or else the next free one."""
    free = count(size)
    return {text: known[text] if text in known else next(free) for text in dict.fromkeys(added)}


def _look_up(
    side: SideFiles, wanted: Collection[str], added: Collection[str]
) -> tuple[dict[str, int], Collection[str]]:
    """Find the ids of some of the added tokens, and which ones the vocabulary has.

    It is read only as far as the last that is `wanted`.
    """
    sought, known, size = set(added), dict[str, int](), 0
    with closing(_ids_in_file(side)) as tokens:
        for text, number in tokens:
            size = max(size, int(number) + 1)
            if text in sought:
                known.setdefault(text, int(number))
                if all(each in known for each in wanted):
                    break
    ids = _numbered_on(added, known, size)
    return {text: ids[text] for text in wanted}, known


def _ids_in_file(side: SideFiles) -> Generator[tuple[str, int]]:
    name = str(vocabulary_file(side))
    file = File.at(side.entries[name])
    if name == JSON:
        yield from tokenizer_json.ids(file)
    elif name == "vocab.json":
        yield from json_documents.members(FileBytes.whole(file))
    elif name == "vocab.txt":
        with documents.as_text(FileBytes.whole(file)) as lines:
            yield from ((line.rstrip("\n"), number) for number, line in enumerate(lines))
    else:
        yield from numbered(tokenizer_model.parse(file)[0])

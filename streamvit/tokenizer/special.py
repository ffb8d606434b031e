"""The special tokens that the files beside a vocabulary name, as transformers reads them."""

from collections.abc import Generator
from contextlib import closing
from io import BytesIO
from typing import Any

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.io import documents, json_documents
from streamvit.io.files import File, FileBytes
from streamvit.tokenizer import tokenizer_json, tokenizer_model
from streamvit.tokenizer.tokens import Added, numbered

CONFIG = "tokenizer_config.json"
# The files that hold a vocabulary, in the order in which transformers prefers them.
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "tekken.json"),
)

_ADDED = "added_tokens_decoder"
_ROLES = [f"{each}_token" for each in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def vocabulary_file(side: SideFiles) -> str | None:
    """The name of the file that has the tokens. A GGUF's own count only where there is none."""
    return next((name for name in VOCABULARIES if name in side.entries), None)


def settings(side: SideFiles) -> Config:
    """The tokenizer's config. Its older form has a part in special_tokens_map.json."""
    config = side.document(CONFIG)
    return config if _ADDED in config else {**config, **side.document("special_tokens_map.json")}


def text_of(token: Any) -> str:
    """The text of a token that a config gives either as that, or with its flags."""
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise TypeError
    return text


def listed(side: SideFiles, config: Config) -> list[Added]:
    """The added tokens that the files beside the vocabulary list, in the order of their ids."""
    if _ADDED in config:
        entries = [(int(number), each) for number, each in config[_ADDED].items()]
    elif "tokenizer.json" in side.entries:  # It has the same, and says which are special.
        entries = []
    else:
        entries = [(n, {"content": text}) for text, n in side.document("added_tokens.json").items()]
    entries.sort(key=lambda entry: entry[0])
    return [tokenizer_json.added_token(*entry) for entry in entries]


def named(config: Config) -> list[Added]:
    """The special tokens that a config names, in the order in which transformers numbers them."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    own = (key for key in config if key.endswith("_token") and isinstance(config[key], str | dict))
    tokens = [config.get(key) for key in dict.fromkeys([*_ROLES, *own])]
    tokens += extra.values() if isinstance(extra, dict) else extra
    entries = (each if isinstance(each, dict) else {"content": each} for each in tokens if each)
    return [tokenizer_json.added_token(None, {**each, "special": True}) for each in entries]


def number_of(side: SideFiles, role: str) -> int | None:
    """The id of a special token such as "eos_token", in a tokenizer of any kind.

    It reads the vocabulary only as far as that token. One that is not there takes the next id.
    """
    config, name = settings(side), vocabulary_file(side)
    if not (config.get(role) and name) or name == "tekken.json":
        return None
    wanted, count = text_of(config[role]), 0
    new = dict.fromkeys(each.text for each in (*listed(side, config), *named(config)))
    with closing(_numbered(name, File.at(side.entries[name]))) as tokens:
        for text, number in tokens:
            if text == wanted:
                return int(number)
            new.pop(text, None)
            count = max(count, number + 1)
    return count + [*new].index(wanted)


def _numbered(name: str, file: File) -> Generator[tuple[str, int]]:
    if name == "tokenizer.json":
        yield from tokenizer_json.ids(file)
    elif name == "vocab.json":
        whole = json_documents.Unread(json_documents.in_utf8(FileBytes.whole(file)))
        yield from json_documents.members(whole)
    elif name == "vocab.txt":
        lines = BytesIO(documents.load(FileBytes.whole(file)))
        yield from numbered(line.rstrip(b"\r\n") for line in lines)
    else:
        yield from numbered(tokenizer_model.parse(file)[0])

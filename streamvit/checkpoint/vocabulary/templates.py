"""Chat templates, which both sides keep by name."""

import json
from collections.abc import Iterator, Mapping

from streamvit.checkpoint import side_files
from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.formats.gguf import Items, Metadata
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.io.remote.paths import Location
from streamvit.sizes import MIB

MOST_TEMPLATES = 100
MOST_TEMPLATE_BYTES = 4 * MIB  # Of all their files.

DEFAULT = "default"
FILE = "chat_template.jinja"
_FOLDER = "additional_chat_templates"
_KEY = "tokenizer.chat_template"


def in_files(side: SideFiles, config: Config) -> Mapping[str, str]:
    """As in transformers, files of their own come before those in the tokenizer's config."""
    total = limits.Tally("The tokenizer", "bytes of chat templates", MOST_TEMPLATE_BYTES)
    found = {name: _text(File.at(path), total) for name, path in _paths(side)}
    if not found:
        given = config.get("chat_template")
        given = given or side.document("chat_template.json").get("chat_template") or {}
        if isinstance(given, list):
            given = {each["name"]: each["template"] for each in given}
        found = {DEFAULT: given} if isinstance(given, str) else given
        total.add(sum(len(name.encode()) + len(text.encode()) for name, text in found.items()))
    limits.check_limit("The tokenizer", "chat templates", len(found), MOST_TEMPLATES)
    return found


def _paths(side: SideFiles) -> Iterator[tuple[str, Location]]:
    if FILE in side.entries:
        yield DEFAULT, side.entries[FILE]
    if folder := side.entries.get(_FOLDER):
        for name, path in side_files.files_in([(_FOLDER, folder)]):
            if name.endswith(".jinja"):
                yield path.name.removesuffix(".jinja"), path


def _text(file: File, total: limits.Tally) -> str:
    total.add(file.size)
    raw = documents.load(FileBytes.whole(file))
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
    except UnicodeError:
        raise file.damaged("it is not in UTF-8") from None


def as_metadata(templates: Mapping[str, str]) -> Metadata:
    keys = {_KEY if name == DEFAULT else f"{_KEY}.{name}": text for name, text in templates.items()}
    names = [name.encode() for name in templates if name != DEFAULT]
    return {**keys, **({f"{_KEY}s": Items.of_texts(names)} if names else {})}


def in_metadata(metadata: Metadata) -> Mapping[str, str]:
    return {
        key[len(_KEY) + 1 :] or DEFAULT: text
        for key, text in metadata.items()
        if f"{key}.".startswith(f"{_KEY}.") and isinstance(text, str)
    }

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
from streamvit.tokenizer.special import CONFIG
from streamvit.tokenizer.tokens import unless_damaged

MOST_TEMPLATES = 100
MOST_TEMPLATE_BYTES = 4 * MIB  # Of all their files.

DEFAULT = "default"
FILE, LEGACY_FILE, _FOLDER = FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates",
)
FIELD = "chat_template"
PROCESSOR = "processor_config.json"
KEY = "tokenizer.chat_template"

Templates = Mapping[str, str]


def chat_templates(side: SideFiles) -> Templates:
    """The templates that a folder's loader or llama.cpp takes, by name. A damaged file has none."""
    with unless_damaged():
        return in_files(side) or in_metadata(side.metadata)
    return {}


def in_files(side: SideFiles) -> Templates:
    """Those of a processor, which has two places of its own for them, or else of the tokenizer."""
    return _in_field(side, PROCESSOR) or _in_field(side, LEGACY_FILE) or of_tokenizer(side)


def of_tokenizer(side: SideFiles) -> Templates:
    """As in transformers, files of their own come before those in the tokenizer's config."""
    total = _tally()
    found = {name: _text(File.at(path), total) for name, path in _paths(side)}
    limits.check_limit("The tokenizer", "chat templates", len(found), MOST_TEMPLATES)
    return found or _in_field(side, CONFIG)


def _in_field(side: SideFiles, name: str) -> Templates:
    given = side.document(name).get(FIELD) or {}
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    found = {DEFAULT: given} if isinstance(given, str) else given
    _tally().add(sum(len(name.encode()) + len(text.encode()) for name, text in found.items()))
    limits.check_limit("The tokenizer", "chat templates", len(found), MOST_TEMPLATES)
    return found


def as_field(templates: Templates) -> Config:
    """The field of a JSON file that holds them."""
    if templates.keys() == {DEFAULT}:
        return {FIELD: templates[DEFAULT]}
    return {FIELD: [{"name": name, "template": text} for name, text in templates.items()]}


def stating(templates: Templates, name: str, side: SideFiles) -> SideFiles:
    """The side files, with these templates in the JSON file of this name."""
    return side.writing({name: {**side.document(name), **as_field(templates)}})


def _tally() -> limits.Tally:
    return limits.Tally("The tokenizer", "bytes of chat templates", MOST_TEMPLATE_BYTES)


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


def as_metadata(templates: Templates) -> Metadata:
    keys = {KEY if name == DEFAULT else f"{KEY}.{name}": text for name, text in templates.items()}
    names = [name.encode() for name in templates if name != DEFAULT]
    return {**keys, **({f"{KEY}s": Items.of_texts(names)} if names else {})}


def in_metadata(metadata: Metadata) -> Templates:
    return {
        key[len(KEY) + 1 :] or DEFAULT: text
        for key, text in metadata.items()
        if f"{key}.".startswith(f"{KEY}.") and isinstance(text, str)
    }

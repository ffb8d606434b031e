"""Chat templates, which a folder and a GGUF both keep by name."""

from collections.abc import Mapping

from streamvit.checkpoint import side_files
from streamvit.checkpoint.side_files import TEMPLATES, Config, SideFiles
from streamvit.formats.gguf import Items, Metadata
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.sizes import MIB
from streamvit.tokenizer.added_tokens import CONFIG

MOST_TEMPLATES = 100
MOST_TEMPLATE_BYTES = 4 * MIB  # Of all their files.

DEFAULT = "default"
FILE, LEGACY_FILE = "chat_template.jinja", "chat_template.json"
FILES = (FILE, LEGACY_FILE, TEMPLATES)
FIELD = "chat_template"
PROCESSOR = "processor_config.json"
KEY = "tokenizer.chat_template"

Templates = Mapping[str, str]


def in_files(side: SideFiles) -> Templates:
    """Read the templates of a processor, which has two places for them, or else the tokenizer's."""
    return _in_field(side, PROCESSOR) or _in_field(side, LEGACY_FILE) or of_tokenizer(side)


def of_tokenizer(side: SideFiles) -> Templates:
    """Read the tokenizer's templates. As in transformers, .jinja files come before its config."""
    total, found = _tally(), {}
    places = ((name, side.entries[name]) for name in (FILE, TEMPLATES) if name in side.entries)
    for name, path in side_files.files_in(places):
        total.add((file := File.at(path)).size)
        key = DEFAULT if name == FILE else path.name.removesuffix(".jinja")
        found[key] = documents.read_text(FileBytes.whole(file))
    found |= {DEFAULT: side.texts[FILE]} if FILE in side.texts else {}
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
    """Make the field of a JSON file that holds these templates."""
    if templates.keys() == {DEFAULT}:
        return {FIELD: templates[DEFAULT]}
    return {FIELD: [{"name": name, "template": text} for name, text in templates.items()]}


def stating(templates: Templates, name: str, side: SideFiles) -> SideFiles:
    """Write these templates into the JSON side file of this name."""
    return side.writing({name: {**side.document(name), **as_field(templates)}})


def _tally() -> limits.Tally:
    return limits.Tally("The tokenizer", "bytes of chat templates", MOST_TEMPLATE_BYTES)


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

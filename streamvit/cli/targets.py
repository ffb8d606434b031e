"""The list of dialects and formats, from their registries."""

import shutil
import textwrap
from typing import Any

from streamvit.cli.streams import printable
from streamvit.dialects.catalogue import Catalogue
from streamvit.formats.base import FileFormat, Format
from streamvit.formats.registry import FILE_FORMATS, FOLDER_FORMATS, WRITABLE

Listing = dict[str, list[dict[str, Any]]]


def list_targets(catalogue: Catalogue) -> Listing:
    """docs/commands.md explains the fields."""
    formats: list[Format] = [*FILE_FORMATS, *FOLDER_FORMATS]
    return {
        "dialects": [
            {
                "name": name,
                "summary": dialect.summary,
                "models": list(dict.fromkeys(table.kind.name for table in dialect.tables)),
                "writable": dialect.is_target,
                "settings": [
                    {
                        "name": key,
                        **{each: setting.get(each) for each in ("help", "choices", "default")},
                    }
                    for key, setting in dialect.settings.items()
                ],
            }
            for name, dialect in catalogue.items()
        ],
        "formats": [
            {
                "name": format.name,
                "suffixes": list(format.suffixes) if isinstance(format, FileFormat) else [],
                "writable": format.name in WRITABLE,
            }
            for format in formats
        ],
    }


def print_targets(listed: Listing) -> None:
    print("Dialects, for --target and --source")
    for dialect in listed["dialects"]:
        models = ", ".join(dialect["models"]) + _read_only(dialect)
        _print_row(dialect["name"], f"{dialect['summary']} [{models}]".strip())
        for setting in dialect["settings"]:
            values = "|".join(setting["choices"] or ["..."])
            default = f" By default {setting['default']}" if setting["default"] else ""
            _print_row("", f"--set {setting['name']}={values}: {setting['help']}{default}")
    print("\nFormats, for --format")
    for format in listed["formats"]:
        _print_row(
            format["name"], (" ".join(format["suffixes"]) or "a folder") + _read_only(format)
        )


def _read_only(entry: dict[str, Any]) -> str:
    return "" if entry["writable"] else "; read only"


def _print_row(label: str, text: str) -> None:
    head = f"  {printable(label):17}  "
    width = max(shutil.get_terminal_size().columns, 60)
    print(textwrap.fill(printable(text), width, initial_indent=head, subsequent_indent=" " * 23))

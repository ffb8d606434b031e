"""What there is to choose from: the dialects with their settings, and the formats."""

from typing import Any

from streamvit.dialects.catalogue import Catalogue
from streamvit.formats import FileFormat, Format
from streamvit.formats.registry import FILE_FORMATS, FOLDER_FORMATS, WRITABLE

Targets = dict[str, list[dict[str, Any]]]


def list_targets(catalogue: Catalogue) -> Targets:
    """List the dialects and the formats. docs/commands.md explains the fields."""
    formats: list[Format] = [*FILE_FORMATS, *FOLDER_FORMATS]
    return {
        "dialects": [
            {
                "name": name,
                "summary": dialect.summary,
                "models": list(dict.fromkeys(table.family.name for table in dialect.tables)),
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

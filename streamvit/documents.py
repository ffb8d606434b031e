"""The TOML that users write: recipes and batch files."""

import tomllib
from pathlib import Path
from typing import Any

from streamvit.errors import Error
from streamvit.formats import headers
from streamvit.lazy.files import File
from streamvit.lazy.storage import FileBytes


def load_document(path: Path, most_bytes: int) -> bytes:
    file = File.at(path)
    headers.check_limit(file, "bytes", file.size, most_bytes)
    return headers.load(FileBytes.whole(file))


def parse_toml(raw: bytes, longest_line: int) -> dict[str, Any]:
    """Its errors complete "The file has a mistake: ...".

    Lines are limited because tomllib's time grows with the square of a dotted key's length.
    """
    encoding = "utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
        if max(map(len, text.split("\n"))) > longest_line:
            raise Error(f"it has a line of more than {longest_line} characters")
        return tomllib.loads(text)
    except UnicodeError:
        raise Error("it is not in UTF-8") from None
    except RecursionError:
        raise Error("it is nested too deeply") from None
    except ValueError as error:
        raise Error(f"it is not TOML: {error}") from None

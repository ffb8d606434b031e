"""The table of formats, and the choice of one: by content to read, and by suffix to write."""

import re
from pathlib import Path

from streamvit.errors import Error
from streamvit.formats import mindspore, npz, safetensors, torch
from streamvit.formats.base import Contents, Format
from streamvit.lazy.storage import File

# In the order of recognition and of preference. safetensors starts with a length, which can
# look like the start of any other format.
FORMATS = {
    format.name: format
    for format in (safetensors.FORMAT, torch.FORMAT, mindspore.FORMAT, npz.FORMAT)
}

_HEAD_BYTES = 2048
_AGAIN = "Download the checkpoint again."
_RESAVE = "streamvit does not read those. Save the weights as safetensors first."
_STRANGERS = {
    rb"\Z": f"is empty. {_AGAIN}",
    rb"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to get the weights.",
    rb"\s*<[!?a-zA-Z]": f"is a web page, probably from a download that failed. {_AGAIN}",
    rb"\x00{16}": f"starts with zeros, as an unfinished download does. {_AGAIN}",
    rb"[\xd8-\xda]\x5e\x3a\x7f": "is an encrypted MindSpore file. Save it again without enc_key.",
    rb"GGUF": f"is a GGUF file. {_RESAVE}",
    rb"PK\x03\x04.*/data\.pkl|\x80[\x02-\x05]": f"is a torch file or a pickle. {_RESAVE}",
}


def read_file(file: File) -> tuple[Format, Contents]:
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
    for format in FORMATS.values():
        if format.reader and format.reader.recognise(head):
            return format, format.reader.read(file)
    for pattern, verdict in _STRANGERS.items():
        if re.match(pattern, head, re.DOTALL):
            raise Error(f"{file} {verdict}")
    readable = ", ".join(name for name, format in FORMATS.items() if format.reader)
    raise Error(
        f"{file} is in no format that streamvit reads ({readable}): it starts with {head[:16]!r}. "
        "Check the path, or download the checkpoint again."
    )


def format_by_suffix(path: Path) -> Format | None:
    suffix = path.suffix.lower()
    return next((format for format in FORMATS.values() if suffix in format.suffixes), None)

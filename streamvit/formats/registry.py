"""The table of formats, and the choice of one: by content to read, and by suffix to write."""

import re
from pathlib import Path

from streamvit.errors import Error
from streamvit.formats import (
    flax,
    headers,
    mindspore,
    npz,
    orbax,
    pickle,
    safetensors,
    torch,
    torch_distributed,
)
from streamvit.formats.base import Contents, FileFormat, FolderFormat, Format
from streamvit.lazy.storage import File, FileBytes

# In the order of recognition and of preference. safetensors starts with a length, which can
# look like the start of any other format, and torch's old files start as a pickle does.
FILE_FORMATS = [
    safetensors.FORMAT,
    torch.FORMAT,
    mindspore.FORMAT,
    npz.FORMAT,
    flax.FORMAT,
    pickle.FORMAT,
]
FOLDER_FORMATS = [orbax.FORMAT, torch_distributed.FORMAT]
WRITABLE: dict[str, Format] = {format.name: format for format in FILE_FORMATS} | {
    format.name: format for format in FOLDER_FORMATS if format.writer
}
SUFFIXES = {suffix: format for format in FILE_FORMATS for suffix in format.suffixes}

_HEAD_BYTES = 2048
_AGAIN = "Download the checkpoint again."
_RESAVE = "streamvit does not read those. Save the weights as safetensors first."
_STRANGERS = {
    rb"\Z": f"is empty. {_AGAIN}",
    rb"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to get the weights.",
    rb"\s*<[!?a-zA-Z]": f"is a web page, probably from a download that failed. {_AGAIN}",
    rb"\x00{16}": f"starts with zeros, as an unfinished download does. {_AGAIN}",
    rb"[\xd8-\xda]\x5e\x3a\x7f": "is an encrypted MindSpore file. Save it again without enc_key.",
    rb"\(dp\d+\n|}q[\x00\x01]|ccollections\n|L\d{24}L\n": (
        "is a pickle of protocol 0 or 1. Save it again with protocol 2 or later."
    ),
    rb"GGUF": f"is a GGUF file. {_RESAVE}",
    rb"\x1f\x8b|.{257}ustar": "is a gzip or tar archive. Unpack it first.",
}


def read_file(file: File) -> tuple[FileFormat, Contents]:
    head = headers.head(FileBytes.whole(file), _HEAD_BYTES)
    for format in FILE_FORMATS:
        if format.recognise(head):
            return format, format.read(file)
    for pattern, verdict in _STRANGERS.items():
        if re.match(pattern, head, re.DOTALL):
            raise Error(f"{file} {verdict}")
    readable = ", ".join(format.name for format in FILE_FORMATS)
    raise Error(
        f"{file} is in no format that streamvit reads ({readable}): it starts with {head[:16]!r}. "
        "Check the path, or download the checkpoint again."
    )


def folder_format(folder: Path) -> FolderFormat | None:
    return next((format for format in FOLDER_FORMATS if format.recognise(folder)), None)


def format_by_suffix(path: Path) -> FileFormat | None:
    return SUFFIXES.get(path.suffix.lower())

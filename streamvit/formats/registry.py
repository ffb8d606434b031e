"""The table of formats. One is chosen by content to read, and by suffix to write."""

from streamvit.formats import (
    FileFormat,
    FolderFormat,
    Format,
    flax,
    gguf,
    mindspore,
    npz,
    orbax,
    pickle,
    safetensors,
    torch,
    torch_distributed,
)
from streamvit.io.remote.paths import Location

# In the order of recognition and of preference. safetensors starts with a length, which can
# look like the start of any other format, and torch's old files start as a pickle does.
_MODULES = (safetensors, torch, mindspore, npz, flax, pickle, gguf)
FILE_FORMATS: list[FileFormat] = [module.FORMAT for module in _MODULES]
FOLDER_FORMATS = [orbax.FORMAT, torch_distributed.FORMAT]
WRITABLE: dict[str, Format] = {format.name: format for format in FILE_FORMATS} | {
    format.name: format for format in FOLDER_FORMATS if format.writer
}
SUFFIXES = {suffix: format for format in FILE_FORMATS for suffix in format.suffixes}


def folder_format(folder: Location) -> FolderFormat | None:
    return next((format for format in FOLDER_FORMATS if format.recognise(folder)), None)


def format_by_suffix(path: Location) -> FileFormat | None:
    return SUFFIXES.get(path.suffix.lower())

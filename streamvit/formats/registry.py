"""The table of formats, and the choice of one: by content to read, and by suffix to write."""

from dataclasses import replace

from streamvit.errors import Error
from streamvit.formats import (
    flax,
    mindspore,
    npz,
    orbax,
    pickle,
    safetensors,
    strangers,
    torch,
    torch_distributed,
)
from streamvit.formats.base import Contents, FileFormat, FolderFormat, Format
from streamvit.lazy.files import File
from streamvit.remote.paths import Location


def _naming_pointers(format: FolderFormat) -> FolderFormat:
    """To a folder's reader, a pointer in place of one of its files is merely damage."""

    def read(folder: Location) -> Contents:
        try:
            contents = format.read(folder)
        except Error:
            strangers.check_cloned(folder)
            raise
        strangers.check_cloned(contents.folder or folder)
        return contents

    return replace(format, read=read)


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
FOLDER_FORMATS = [_naming_pointers(orbax.FORMAT), _naming_pointers(torch_distributed.FORMAT)]
WRITABLE: dict[str, Format] = {format.name: format for format in FILE_FORMATS} | {
    format.name: format for format in FOLDER_FORMATS if format.writer
}
SUFFIXES = {suffix: format for format in FILE_FORMATS for suffix in format.suffixes}


def read_file(file: File) -> tuple[FileFormat, Contents]:
    head = strangers.head_of(file)
    strangers.check_downloaded(file, head)
    for format in FILE_FORMATS:
        # Text with blank lines at its top starts as a MindSpore file does.
        if format.recognise(head) and not strangers.is_text(head):
            return format, format.read(file)
    raise strangers.unknown_error(file, head, (format.name for format in FILE_FORMATS))


def folder_format(folder: Location) -> FolderFormat | None:
    return next((format for format in FOLDER_FORMATS if format.recognise(folder)), None)


def format_by_suffix(path: Location) -> FileFormat | None:
    return SUFFIXES.get(path.suffix.lower())

"""Open a source: one file, an index of shards, or a folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from streamvit.errors import Error, explaining, listing
from streamvit.formats import folders, headers
from streamvit.formats.base import Contents, FolderFormat, Format
from streamvit.formats.registry import FILE_FORMATS, folder_format, read_file
from streamvit.formats.selection import select
from streamvit.formats.shards import INDEX_ENDING
from streamvit.lazy.files import File
from streamvit.remote.paths import Location, is_listed
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Source:
    path: Location
    format: Format
    tensors: Sequence[Tensor]
    left_out: Mapping[str, str]  # Its other tensors, each with the reason.
    notes: Sequence[str]
    parts: Sequence[Path]  # The local files and folders that it is made of.
    config_path: Location | None
    wrapper: str  # The prefix that the names have lost.

    @property
    def folder(self) -> Location | None:
        """The model folder, if the source is one."""
        return self.config_path.parent if self.config_path else None

    def read_config(self) -> Mapping[str, Any]:
        return headers.read_json(File.at(self.config_path)) if self.config_path else {}


def open_source(path: Location, key: str | None) -> Source:
    """Read the headers, and no tensor's data."""
    with explaining(f"read {path}"):
        format: Format | None = folder_format(path) if path.is_dir() else None
        if isinstance(format, FolderFormat):
            contents = format.read(path)
            parts: list[Location] = [*(contents.folder or path).iterdir()]
        else:
            format, contents, parts = _read_files(path)
        selection = select(str(path), contents.entries, key, format.is_tree)
        config = _find_config(path)
    notes = [*contents.notes, *selection.notes]
    local = [part for part in (*parts, config) if isinstance(part, Path)]
    return Source(
        path, format, selection.tensors, selection.left_out, notes, local, config, selection.wrapper
    )


def _read_files(path: Location) -> tuple[Format, Contents, list[Location]]:
    named = folders.choose_files(path) if path.is_dir() else [path]
    paths, listed = folders.read_index(named[0]) if _is_index(named[0]) else (named, ())
    # One at a time, so that a limit on them all is met before they are all in memory.
    shards = (read_file(File.at(each)) for each in dict.fromkeys(paths))
    format, first = next(shards)
    others = (entry for _, shard in shards for entry in shard.entries)
    entries = list(headers.bounded(str(path), chain(first.entries, others)))

    held = {("/" if format.is_tree else ".").join(entry.keys) for entry in entries}
    if absent := [name for name in listed if name not in held]:
        raise Error(
            f"The index of {path} lists {listing(absent)}, which no shard holds. "
            "Check that the index and the shards come from one checkpoint."
        )
    notes = []
    if (numbered := folders.NUMBERED.fullmatch(path.name)) and int(numbered[3]) > 1:
        notes.append(f"{path} is one shard of {int(numbered[3])}. For them all, name their folder.")
    if _is_index(named[0]) and path != named[0]:
        rival = named[0].name[: -len(INDEX_ENDING)]
        if (path / rival) not in paths and (path / rival).is_file():
            notes.append(
                f"Read {named[0]}, and not the {rival} beside it, which transformers prefers."
            )
    return format, Contents(entries, notes), [*named, *paths]


def _is_index(path: Location) -> bool:
    return path.name.lower().endswith(INDEX_ENDING)


def _find_config(path: Location) -> Location | None:
    # Beside a lone file with a name of its own, a config.json may be any other model's.
    is_standard = _is_index(path) or any(path.stem == each.shard_stem for each in FILE_FORMATS)
    if not (path.is_dir() or is_standard):
        return None
    config = (path if path.is_dir() else path.parent) / "config.json"
    return config if is_listed(config) else None

"""Open a source: one file, an index of shards, a folder, or a mapping in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from streamvit.checkpoint import diagnosis, folders
from streamvit.checkpoint.weights import choose_weights
from streamvit.errors import Error, explaining, listing
from streamvit.formats import Entry, FolderFormat, Format, Keys
from streamvit.formats.common import headers
from streamvit.formats.registry import FILE_FORMATS, folder_format
from streamvit.io import documents, limits
from streamvit.io.files import File
from streamvit.io.remote.paths import Location, is_listed
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor, computed

_MAPPING = "The mapping"


@dataclass(frozen=True)
class Source:
    name: str
    format: str
    is_tree: bool
    tensors: Sequence[Tensor]
    wrapper: str  # The prefix that the names have lost.
    parts: Sequence[Path] = ()  # The local files and folders that it is made of.
    config_path: Location | None = None

    @property
    def folder(self) -> Location | None:
        """The model folder, if the source is one."""
        return self.config_path.parent if self.config_path else None

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """Read only when it is wanted, so that a damaged one stops no job that can do without."""
        return documents.read_json(File.at(self.config_path)) if self.config_path else {}


def open_source(path: Location | Mapping[str, Any], key: str | None, ledger: Ledger) -> Source:
    """Read the headers, and no tensor's data."""
    if isinstance(path, Mapping):
        weights = choose_weights(_MAPPING, list(_mapping_entries(path)), key, False, ledger)
        return Source(_MAPPING, "mapping", False, *weights)
    with explaining(f"read {path}"):
        if path.is_dir() and (folder := folder_format(path)):
            format, entries, parts = _read_folder(folder, path, ledger)
        else:
            format, entries, parts = _read_files(path, ledger)
        weights = choose_weights(str(path), entries, key, format.is_tree, ledger)
        config = _find_config(path)
    local = [part for part in (*parts, config) if isinstance(part, Path)]
    return Source(str(path), format.name, format.is_tree, *weights, local, config)


def _read_folder(
    format: FolderFormat, path: Location, ledger: Ledger
) -> tuple[Format, list[Entry], list[Location]]:
    folder = format.choose(path, ledger)
    # To a folder's reader, a pointer in place of one of its files would be merely damage.
    diagnosis.check_cloned(folder)
    return format, list(headers.bounded(folder, format.read(folder))), [*folder.iterdir()]


def _read_files(path: Location, ledger: Ledger) -> tuple[Format, list[Entry], list[Location]]:
    named = folders.choose_files(path) if path.is_dir() else [path]
    paths, listed = folders.read_index(named[0]) if _is_index(named[0]) else (named, ())
    format = diagnosis.format_of(File.at(paths[0]))
    # One at a time, so that a limit on them all is met before they are all in memory.
    files = map(File.at, dict.fromkeys(paths))
    found = (entry for file in files for entry in diagnosis.format_of(file).read(file))
    entries = list(headers.bounded(path, found))

    held = {("/" if format.is_tree else ".").join(entry.keys) for entry in entries}
    if absent := [name for name in listed if name not in held]:
        raise Error(
            f"The index of {path} lists {listing(absent)}, which no shard holds. "
            "Check that the index and the shards come from one checkpoint."
        )
    if (numbered := folders.NUMBERED.fullmatch(path.name)) and int(numbered[3]) > 1:
        ledger.note(f"{path} is one shard of {int(numbered[3])}. For them all, name their folder.")
    if _is_index(named[0]) and path != named[0]:
        rival = named[0].name[: -len(folders.INDEX_ENDING)]
        if (path / rival) not in paths and (path / rival).is_file():
            ledger.note(
                f"Read {named[0]}, and not the {rival} beside it, which transformers prefers."
            )
    return format, entries, [*named, *paths]


def _mapping_entries(node: Any, keys: Keys = ()) -> Iterator[Entry]:
    limits.check_depth(_MAPPING, len(keys))
    if computed.is_array(node):
        yield Entry(keys, partial(computed.wrap, ".".join(keys), node))
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _mapping_entries(child, (*keys, str(key)))
    else:
        yield Entry(keys, None)


def _is_index(path: Location) -> bool:
    return path.name.lower().endswith(folders.INDEX_ENDING)


def _find_config(path: Location) -> Location | None:
    # Beside a lone file with a name of its own, a config.json may be any other model's.
    is_standard = _is_index(path) or any(path.stem == each.shard_stem for each in FILE_FORMATS)
    if not (path.is_dir() or is_standard):
        return None
    config = (path if path.is_dir() else path.parent) / "config.json"
    return config if is_listed(config) else None

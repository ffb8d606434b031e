"""Open a source: one file, an index of shards, a folder, or a mapping in memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from streamvit.checkpoint import diagnosis, folders, gguf, ranks
from streamvit.checkpoint.side_files import SideFiles, config_in
from streamvit.checkpoint.weights import choose_weights
from streamvit.errors import DamagedError, UsageError, explaining, listing
from streamvit.formats import (
    INDEX_ENDING,
    Entry,
    FolderFormat,
    Format,
    Keys,
    safetensors,
    torch_distributed,
)
from streamvit.formats.common import headers
from streamvit.formats.gguf import FORMAT as GGUF
from streamvit.formats.registry import folder_format
from streamvit.io import limits
from streamvit.io.files import File, files_of
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor, in_memory

_MAPPING = "The mapping"
_FSDP_WEIGHTS = "pytorch_model_fsdp_0"


@dataclass(frozen=True)
class Source:
    name: str
    format: str
    is_tree: bool
    tensors: Sequence[Tensor]
    wrapper: str  # The prefix that the names have lost.
    parts: Sequence[Path] = ()  # The local files and folders that it is made of.
    files: Sequence[Location] = ()  # Those that its weights were read from.
    side_files: SideFiles = field(default_factory=SideFiles)


def open_source(
    path: Location | Mapping[str, Any],
    key: str | None,
    ledger: Ledger,
    config: Location | None = None,
) -> Source:
    """Read the headers, and no tensor's data. `config` supplies the side files that it lacks."""
    if isinstance(path, Mapping):
        weights = choose_weights(_MAPPING, list(_mapping_entries(path)), key, False, ledger)
        storages = (storage for tensor in weights[0] for storage in tensor.array.storages())
        local = [file.path for file in files_of(storages) if isinstance(file.path, Path)]
        side = SideFiles(supplied=config)
        return Source(_MAPPING, "mapping", False, *weights, local, side_files=side)
    diagnosis.check_present(path)
    with explaining(f"read {path}"):
        is_as_it_is = key == "." and not path.is_dir()
        if not is_as_it_is and torch_distributed.is_member(path):
            path = path.parent
        inner = _distributed_weights(path)
        whole = None
        if inner.is_dir() and (folder := folder_format(inner)):
            format, entries, files = _read_folder(folder, inner, ledger)
        elif is_as_it_is or not (whole := ranks.join(path, ledger, config)):
            named = folders.choose_files(path, ledger) if path.is_dir() else [path]
            if not _is_index(named[0]) and diagnosis.format_of(File.at(named[0])) is GGUF:
                return _open_gguf(named[0], key, config, ledger)
            format, entries, files = _read_files(path, named, ledger)
            whole = None if is_as_it_is else ranks.join_by_content(files[-1], entries, ledger)
        if whole:
            format, entries, files = whole.format, list(whole.entries), list(whole.files)
            key = whole.key if key is None else key
        tensors, wrapper = choose_weights(str(path), entries, key, format.is_tree, ledger)
        if not (whole or is_as_it_is):
            ranks.check_not_hollow(path, entries, tensors)
        side = SideFiles(
            whole.model_folder if whole else _model_folder(path), files[0].name, config
        )
        local = [part for part in (*files, side.config_path) if isinstance(part, Path)]
    files = [*files, inner]
    return Source(str(path), format.name, format.is_tree, tensors, wrapper, local, files, side)


def _distributed_weights(path: Location) -> Location:
    """A trainer's step keeps them in a folder of their own, beside the config and the optimizer."""
    has_them = path.is_dir() and (path / _FSDP_WEIGHTS).is_dir()
    return path / _FSDP_WEIGHTS if has_them and not folders.other_weights(path, ()) else path


def _read_folder(
    format: FolderFormat, path: Location, ledger: Ledger
) -> tuple[Format, list[Entry], list[Location]]:
    folder = format.choose(path, ledger)
    # To a folder's reader, a pointer in place of one of its files would be merely damage.
    diagnosis.check_cloned(folder)
    return format, list(headers.bounded(folder, format.read(folder))), [*folder.iterdir()]


def _open_gguf(path: Location, key: str | None, config: Location | None, ledger: Ledger) -> Source:
    """It says all itself, so a config.json beside it is not read."""
    entries, files, metadata = gguf.read_splits(path, alone=key == ".")
    tensors, wrapper = choose_weights(str(path), entries, key, False, ledger)
    side = SideFiles(supplied=config, metadata=metadata, embedded=gguf.settings(metadata, tensors))
    local = [part for part in (*files, side.config_path) if isinstance(part, Path)]
    return Source(str(path), GGUF.name, False, tensors, wrapper, local, files, side)


def _read_files(
    path: Location, named: Sequence[Location], ledger: Ledger
) -> tuple[Format, list[Entry], list[Location]]:
    paths, placed = folders.read_index(named[0]) if _is_index(named[0]) else (named, {})
    format = diagnosis.format_of(File.at(paths[0]))
    if format is safetensors.FORMAT and len(paths) > 1:
        safetensors.check_shards(path, map(File.at, dict.fromkeys(paths)))
    # One at a time, so that a limit on them all is met before they are all in memory.
    shards: list[str] = []

    def found() -> Iterator[Entry]:
        for file in map(File.at, dict.fromkeys(paths)):
            shard = file.path.name
            for entry in diagnosis.format_of(file).read(file):
                shards.append(shard)
                yield entry

    entries = list(headers.bounded(path, found()))
    if placed:
        entries = _as_indexed(path, entries, shards, placed, format, ledger)
    if (numbered := folders.NUMBERED.fullmatch(path.name)) and int(numbered[3]) > 1:
        ledger.warn(f"{path} is one shard of {int(numbered[3])}. For them all, name their folder.")
    if _is_index(named[0]) and path != named[0]:
        rival = named[0].name[: -len(INDEX_ENDING)]
        if (path / rival) not in paths and (path / rival).is_file():
            ledger.note(
                f"Read {named[0]}, and not the {rival} beside it, which transformers prefers."
            )
    return format, entries, [*named, *paths]


def _as_indexed(
    path: Location,
    found: Sequence[Entry],
    shards: Sequence[str],
    placed: Mapping[str, str],
    format: Format,
    ledger: Ledger,
) -> list[Entry]:
    """`shards` names each entry's. Of two copies, the index settles which counts."""
    names = [("/" if format.is_tree else ".").join(entry.keys) for entry in found]
    counts = Counter(names)
    if absent := [name for name in placed if name not in counts]:
        raise DamagedError(
            f"The index of {path} lists {listing(absent)}, which no shard holds. "
            "Check that the index and the shards come from one checkpoint."
        )
    settled = {
        name
        for name, shard in zip(names, shards, strict=True)
        if counts[name] > 1 and PurePosixPath(placed.get(name, "")).name == shard
    }
    entries = []
    for name, entry, shard in zip(names, found, shards, strict=True):
        if name in settled and PurePosixPath(placed[name]).name != shard:
            ledger.left_out[f"{name} in {shard}"] = f"the index names the copy in {placed[name]}"
        else:
            entries.append(entry)
    pairs = zip(names, found, strict=True)
    if unlisted := listing(name for name, each in pairs if each.describe and name not in placed):
        ledger.note(
            f"The index does not list {unlisted}. They are read, as their shards hold them."
        )
    return entries


def check_values(mapping: Mapping[str, Any]) -> None:
    """Refuse what was meant for a weight, and would be passed over as a trainer's `epoch` is."""
    for name, value in mapping.items():
        if isinstance(value, Tensor | Mapping) or in_memory.is_array(value):
            continue
        # A torch module may put any object in its state dict under this name.
        is_named_so = "." in str(name) and not str(name).endswith("._extra_state")
        if is_named_so or hasattr(value, "shape"):
            raise UsageError(
                f"{name!r} is of the type {type(value).__name__}, and not a NumPy array, a torch "
                "tensor or a streamvit.Tensor. Make it one with numpy.asarray, or leave it out."
            )


def _mapping_entries(node: Any, keys: Keys = ()) -> Iterator[Entry]:
    limits.check_depth(_MAPPING, len(keys))
    if isinstance(node, Tensor):
        yield Entry(keys, lambda: node.array, blocks=node.blocks)
    elif in_memory.is_array(node):
        yield Entry(keys, partial(in_memory.wrap, ".".join(keys), node))
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _mapping_entries(child, (*keys, str(key)))
    else:
        yield Entry(keys, None)


def _is_index(path: Location) -> bool:
    return path.name.lower().endswith(INDEX_ENDING)


def _model_folder(path: Location) -> Location | None:
    if path.is_dir():
        return path.parent if path.name == _FSDP_WEIGHTS else path
    # Beside a lone file with a name of its own, a config.json may be any other model's.
    is_standard = _is_index(path) or path.stem in folders.STEMS or path.stem == "consolidated.00"
    return path.parent if is_standard and config_in(path.parent, path.name) else None

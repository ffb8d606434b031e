"""Open a source: one file, an index of shards, a folder, or a mapping in memory."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from streamvit.checkpoint import Checkpoint, diagnosis, folders, gguf, ranks
from streamvit.checkpoint.ranks import fsdp, stubs, trained_adapter
from streamvit.checkpoint.ranks.series import Whole
from streamvit.checkpoint.side_files import SideFiles, config_in
from streamvit.checkpoint.weights import choose_weights
from streamvit.dialects.configs import without
from streamvit.errors import DamagedError, UsageError, explaining, listing
from streamvit.formats import Entry, Keys, safetensors, torch_distributed
from streamvit.formats.common import headers
from streamvit.formats.gguf import FORMAT as GGUF
from streamvit.formats.registry import folder_format
from streamvit.io import limits
from streamvit.io.files import File, files_of
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor, in_memory

_MAPPING = "The mapping"


def open_source(
    path: Location | Mapping[str, Any],
    key: str | None,
    ledger: Ledger,
    config: Location | None = None,
) -> Checkpoint:
    """Read the headers, and no tensor's data. `config` supplies the side files that it lacks."""
    if isinstance(path, Mapping):
        weights = choose_weights(_MAPPING, list(_mapping_entries(path)), key, False, ledger)
        storages = (storage for tensor in weights[0] for storage in tensor.array.storages())
        local = [file.path for file in files_of(storages) if isinstance(file.path, Path)]
        side = SideFiles(supplied=config)
        return Checkpoint(_MAPPING, "mapping", False, *weights, local, side_files=side)
    diagnosis.check_present(path)
    with explaining(f"read {path}"):
        is_as_it_is = key == "." and not path.is_dir()
        if not is_as_it_is and torch_distributed.is_member(path):
            path = path.parent
        whole = None if is_as_it_is else _of_ranks_or_folder(path, config, ledger)
        if whole is None:
            named = folders.choose_files(path, ledger) if path.is_dir() else [path]
            is_indexed = folders.is_index(named[0].name)
            if not is_indexed and diagnosis.format_of(File.at(named[0])) is GGUF:
                return _open_gguf(named[0], key, config, ledger)
            saved = _read_files(path, named, ledger)
            _remark_on_a_shard(path, config, ledger)
            whole = None if is_as_it_is else _in_place_of(saved, path, config, ledger)
        found = whole or saved
        name, format, files = found.files[0].name, found.format, found.files
        if whole and (adapter := trained_adapter.as_peft_saves(whole)):
            found, name = adapter, trained_adapter.STEM
        chosen = found.key if key is None else key
        tensors, wrapper = choose_weights(str(path), found.entries, chosen, format.is_tree, ledger)
        if not (whole or key == "."):
            stubs.refuse(path, found.entries, tensors)
        side = SideFiles(found.model_folder, name, config)
        # An output has the usual names, so its config must not name the source's file.
        side = side.edited(lambda config: without(config, folders.WEIGHTS_FIELD))
        local = [each for each in (*files, side.config_path) if isinstance(each, Path)]
    files = [*files, _distributed_weights(path)]
    return Checkpoint(str(path), format.name, format.is_tree, tensors, wrapper, local, files, side)


def _of_ranks_or_folder(path: Location, config: Location | None, ledger: Ledger) -> Whole | None:
    """Read a checkpoint that is a folder, or a trainer's ranks. None for files of weights."""
    inner = _distributed_weights(path)
    if not (inner.is_dir() and (format := folder_format(inner))):
        return ranks.join(path, ledger, config)
    folder = format.choose(inner, ledger)
    # To a folder's reader, a pointer in place of one of its files would be merely damage.
    diagnosis.check_cloned(folder)
    entries = list(headers.bounded(folder, format.read(folder)))
    return Whole(format, entries, [*folder.iterdir()], _model_folder(path))


def _distributed_weights(path: Location) -> Location:
    inner = fsdp.distributed_in(path) if path.is_dir() else None
    return inner if inner and not folders.other_weights(path, ()) else path


def _in_place_of(
    saved: Whole, path: Location, config: Location | None, ledger: Ledger
) -> Whole | None:
    """Join the ranks, if what was read turns out to be one rank's piece or a stub."""
    if path.is_dir() and (step := stubs.ranks_behind(path, saved.files[0], saved.entries, ledger)):
        return _of_ranks_or_folder(step, config, ledger)
    return ranks.join_by_content(saved.files[-1], saved.entries, ledger)


def _remark_on_a_shard(path: Location, config: Location | None, ledger: Ledger) -> None:
    if (numbered := folders.NUMBERED.fullmatch(path.name)) and int(numbered[3]) > 1:
        sentence = f"{path} is one shard of {int(numbered[3])}. For them all, name their folder."
        if config:  # The output would pass for a model.
            ledger.doubt("partial-source", sentence)
        else:
            ledger.warn(sentence)


def _open_gguf(
    path: Location, key: str | None, config: Location | None, ledger: Ledger
) -> Checkpoint:
    """Open a GGUF with its splits. It says all itself, so a config.json beside it is not read."""
    entries, files, metadata = gguf.read_splits(path, alone=key == ".")
    tensors, wrapper = choose_weights(str(path), entries, key, False, ledger)
    side = SideFiles(supplied=config, metadata=metadata, embedded=gguf.settings(metadata, tensors))
    local = [each for each in (*files, side.config_path) if isinstance(each, Path)]
    return Checkpoint(str(path), GGUF.name, False, tensors, wrapper, local, files, side)


def _read_files(path: Location, named: Sequence[Location], ledger: Ledger) -> Whole:
    paths, placed = folders.read_index(named[0]) if folders.is_index(named[0].name) else (named, {})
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
    whole = Whole(format, entries, [*named, *paths], _model_folder(path))
    return _as_indexed(path, whole, shards, placed, ledger) if placed else whole


def _as_indexed(
    path: Location, whole: Whole, shards: Sequence[str], placed: Mapping[str, str], ledger: Ledger
) -> Whole:
    """Hold the entries, whose `shards` are given, against the index. It settles two copies."""
    names = [("/" if whole.format.is_tree else ".").join(entry.keys) for entry in whole.entries]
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
    for name, entry, shard in zip(names, whole.entries, shards, strict=True):
        if name in settled and PurePosixPath(placed[name]).name != shard:
            ledger.left_out[f"{name} in {shard}"] = f"the index names the copy in {placed[name]}"
        else:
            entries.append(entry)
    pairs = zip(names, whole.entries, strict=True)
    if unlisted := listing(name for name, each in pairs if each.make_array and name not in placed):
        ledger.note(
            f"The index does not list {unlisted}. They are read, as their shards hold them."
        )
    return replace(whole, entries=entries)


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


def _model_folder(path: Location) -> Location | None:
    if path.is_dir():
        return path.parent if path.name == fsdp.WEIGHTS else path
    # Beside a lone file with a name of its own, a config.json may be any other model's.
    is_standard = folders.is_index(path.name) or path.stem in (*folders.STEMS, "consolidated.00")
    return path.parent if is_standard and config_in(path.parent, path.name) else None

"""What a folder holds already: the checkpoint that an output would replace, and any adapter."""

import os
import re
from collections.abc import Collection, Iterator, Sequence

from streamvit.checkpoint import folders, named_files, side_files
from streamvit.checkpoint.side_files import ADAPTER_CONFIG
from streamvit.formats import INDEX_ENDING, FileFormat
from streamvit.io.remote.paths import Location

# peft's names, and mlx-lm's, which puts the step in front of an earlier save.
_ADAPTER = re.compile(
    r"(adapter_model(-\d+-of-\d+)?|(\d+_)?adapters)\.(safetensors|bin|pth?|npz)(\.index\.json)?"
)


def is_adapter(name: str) -> bool:
    """Is this the name of an adapter's weights, or of its config?"""
    return name == ADAPTER_CONFIG or bool(_ADAPTER.fullmatch(name))


def adapter_in(folder: Location, names: Collection[str]) -> set[str]:
    """Pick the names of an adapter's files. Beside no model, all side files are the adapter's."""
    own = set(filter(is_adapter, names))
    if own and not any(map(is_model, folders.other_weights(folder, ()))):
        own.update(filter(side_files.is_loaded, names))
    return own


def is_model(name: str) -> bool:
    """Do loaders look for a model's weights under such a name?"""
    return name.startswith(folders.STEMS) and not is_adapter(name)


def older_checkpoint(format: FileFormat, folder: Location) -> list[Location]:
    """List a model's weights in this format, the index first, and then its side files."""
    paths: list[Location] = [path for path in folder.iterdir() if not is_adapter(path.name)]
    paths.sort(key=lambda path: (not path.name.endswith(INDEX_ENDING), path.name))
    suffix, ending = re.escape(format.suffixes[0]), re.escape(INDEX_ENDING)
    # Beside the first that it has, any other is a model of its own.
    for stem in (format.shard_stem, *folders.STEMS):
        ours = re.compile(rf"{stem}(-\d+-of-\d+)?{suffix}({ending})?")
        if weights := [path for path in paths if ours.fullmatch(path.name) and not path.is_dir()]:
            return [*weights, *_belonging_to(stem, folder, paths)]
    return []


def _belonging_to(weights: str, folder: Location, paths: Sequence[Location]) -> list[Location]:
    """Pick what a loader would take with these weights. In doubt, a file is the user's own."""
    config = side_files.config_in(folder, weights)
    others = {*side_files.CONFIGS} - {config and config.name}  # They go with other weights.
    own = (path for path in paths if path.name not in others)
    loaded = {path.name: path for path in own if side_files.is_loaded(path.name)}
    named = named_files.named_by({name: path for name, path in loaded.items() if path.is_file()})
    entries = {name.partition("/")[0] for name in named.needed}
    whole = {name for name in entries if set(_contents(folder, name)) <= named.needed.keys()}
    return [path for path in paths if path.name in loaded or path.name in whole]


def _contents(folder: Location, name: str) -> Iterator[str]:
    """Name an entry of a folder, or else each file that lies within that entry."""
    path = folder / name
    if not path.is_dir() or os.path.islink(str(path)):
        yield name
        return
    for inner in path.iterdir():
        yield from _contents(folder, f"{name}/{inner.name}")

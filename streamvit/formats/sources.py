"""Open a source: one file, an index of shards, or a folder that holds either."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from streamvit.errors import Error, explaining, listing
from streamvit.formats import headers
from streamvit.formats.base import Contents, Format
from streamvit.formats.registry import FORMATS, format_by_suffix, read_file
from streamvit.formats.shards import INDEX_ENDING
from streamvit.lazy.storage import File

_NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)", re.ASCII)
_MOST_MISSING = 200
# transformers' Trainer leaves these beside the weights.
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")


@dataclass(frozen=True)
class Source:
    path: Path
    format: Format
    contents: Contents
    paths: Sequence[Path]  # Every file that is part of it.
    config_path: Path | None
    notes: Sequence[str]

    def read_config(self) -> Mapping[str, Any]:
        if self.config_path is None:
            return {}
        return _read_json(File.at(self.config_path))


def open_source(path: Path) -> Source:
    """Read the headers, and no tensor's data."""
    with explaining(f"read {path}"):
        is_folder = path.is_dir()
        paths = _choose_files(path) if is_folder else [path]
        first = paths[0]
        is_index = first.name.lower().endswith(INDEX_ENDING)
        placed = _read_index(File.at(first)) if is_index else {}
        if is_index:
            paths = _present(first.parent, sorted(set(placed.values())), f"that {first} names")

    shards = [read_file(File.at(each)) for each in paths]
    contents = Contents(
        [tensor for _, shard in shards for tensor in shard.tensors],
        [checksum for _, shard in shards for checksum in shard.checksums],
        list(dict.fromkeys(text for _, shard in shards for text in shard.texts)),
    )
    _check_names(path, contents, placed)
    config = _find_config(first, alone=not (is_folder or is_index))

    notes = []
    if contents.texts:
        notes.append(f"The source's text entries are not carried over: {listing(contents.texts)}.")
    if (numbered := _NUMBERED.fullmatch(path.name)) and int(numbered[3]) > 1:
        notes.append(f"{path} is one shard of {int(numbered[3])}. For them all, name their folder.")
    return Source(
        path, shards[0][0], contents, [first, *paths, *filter(None, [config])], config, notes
    )


def other_weights(folder: Path, known: Collection[str]) -> list[str]:
    """The files of a folder, beyond those known, that a loader could take for its checkpoint."""
    return [
        name for name in _candidates(folder) if format_by_suffix(Path(name)) and name not in known
    ]


def _find_config(beside: Path, alone: bool) -> Path | None:
    # Beside a lone file with a name of its own, a config.json may be any other model's.
    if alone and all(beside.stem != format.shard_stem for format in FORMATS.values()):
        return None
    config = beside.with_name("config.json")
    return config if os.path.lexists(config) else None


def _check_names(path: Path, contents: Contents, placed: Mapping[str, str]) -> None:
    names = Counter(tensor.name for tensor in contents.tensors)
    if not names:
        raise Error(f"{path} holds no tensors. Check that it is the file with the weights.")
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Error(
            f"{path} holds more than one tensor named {listing(repeated)}. "
            "Check that its files all come from one checkpoint."
        )
    if absent := [name for name in placed if name not in names]:
        raise Error(
            f"The index of {path} lists {listing(absent)}, which no shard holds. "
            "Check that the index and the shards come from one checkpoint."
        )


def _candidates(folder: Path) -> list[str]:
    return sorted(
        entry.name
        for entry in folder.iterdir()
        if not (
            entry.name.startswith(".") or _TRAINER_STATE.fullmatch(entry.name) or entry.is_dir()
        )
    )


def _choose_files(folder: Path) -> list[Path]:
    """An index wins over bare files, and an earlier format over a later one."""
    names = _candidates(folder)
    for ending in (INDEX_ENDING, ""):
        for format in FORMATS.values():
            found = [
                name
                for name in names
                if name.lower().endswith(ending)
                and format_by_suffix(Path(name.lower().removesuffix(ending))) is format
            ]
            if found:
                return _one_checkpoint(folder, found)
    suffixes = ", ".join(suffix for format in FORMATS.values() for suffix in format.suffixes)
    raise Error(f"{folder} has no index of shards and no file ending in {suffixes}. Name the file.")


def _one_checkpoint(folder: Path, names: list[str]) -> list[Path]:
    """A single file, or a whole numbered series such as model-00001-of-00003.safetensors."""
    if numbered := _NUMBERED.fullmatch(names[0]):
        stem, number, total, suffix = numbered.groups()
        first = min(int(number), 1)  # Some writers count from zero.
        numbers = range(first, first + int(total))
        series = (f"{stem}-{each:0{len(number)}}-of-{total}{suffix}" for each in numbers)
        paths = _present(folder, series, f"of the checkpoint in {folder}")
    else:
        paths = [folder / names[0]]
    if {path.name for path in paths} != set(names):
        raise Error(f"{folder} holds more than one checkpoint: {listing(names)}. Name one of them.")
    return paths


def _present(folder: Path, names: Iterable[str], whose: str) -> list[Path]:
    paths: list[Path] = []
    missing: list[str] = []
    for name in names:
        if (folder / name).exists():
            paths.append(folder / name)
        elif len(missing) <= _MOST_MISSING:
            missing.append(name)
        else:
            break
    if missing:
        raise Error(
            f"Files {whose} are missing: {listing(missing, _MOST_MISSING)}. Copy or download them."
        )
    return paths


def _read_index(file: File) -> dict[str, str]:
    placed = _read_json(file).get("weight_map")
    if not (isinstance(placed, dict) and placed):
        raise file.damaged("it has no weight_map from tensors to shards")
    for shard in placed.values():
        if not (isinstance(shard, str) and _stays_inside(shard)):
            raise Error(
                f"{file} names the shard {shard!r}, which is not a file inside its folder. "
                "Correct the index."
            )
    return placed


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return name.isprintable() and not path.is_absolute() and ".." not in path.parts


def _read_json(file: File) -> dict[str, Any]:
    headers.check_limit(file, "bytes of JSON", file.size, headers.MOST_HEADER_BYTES)
    with file.open() as stream:
        return headers.parse_json(file, stream.read())

"""Find the files of the one checkpoint in a model folder."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from streamvit.errors import Error, listing
from streamvit.formats import headers
from streamvit.formats.registry import FILE_FORMATS, SUFFIXES, format_by_suffix
from streamvit.formats.shards import INDEX_ENDING
from streamvit.lazy.storage import File

NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)", re.ASCII)

_MOST_MISSING = 200
# transformers' Trainer leaves these beside the weights.
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")


def _candidates(folder: Path) -> list[str]:
    return sorted(
        entry.name
        for entry in folder.iterdir()
        if not (
            entry.name.startswith(".") or _TRAINER_STATE.fullmatch(entry.name) or entry.is_dir()
        )
    )


def choose_files(folder: Path) -> list[Path]:
    """An index wins over bare files, and an earlier format over a later one."""
    names = _candidates(folder)
    for ending in (INDEX_ENDING, ""):
        for format in FILE_FORMATS:
            found = [
                name
                for name in names
                if name.lower().endswith(ending)
                and format_by_suffix(Path(name.lower().removesuffix(ending))) is format
            ]
            if found:
                return _one_checkpoint(folder, found)
    raise Error(
        f"{folder} is no Orbax or distributed checkpoint, and has no index of shards and no file "
        f"ending in {', '.join(SUFFIXES)}. Name the file."
    )


def _one_checkpoint(folder: Path, names: list[str]) -> list[Path]:
    """A single file, or a whole numbered series such as model-00001-of-00003.safetensors."""
    if numbered := NUMBERED.fullmatch(names[0]):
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


def read_index(index: Path) -> tuple[list[Path], Collection[str]]:
    """The shards, and the names of the tensors that they should hold."""
    file = File.at(index)
    placed = headers.read_json(file).get("weight_map")
    if not (isinstance(placed, dict) and placed):
        raise file.damaged("it has no weight_map from tensors to shards")
    for shard in placed.values():
        headers.path_inside(index.parent, shard, file)
    return _present(index.parent, sorted(set(placed.values())), f"that {index} names"), placed


def other_weights(folder: Path, known: Collection[str]) -> list[str]:
    """The files of a folder, beyond those known, that a loader could take for its checkpoint."""
    return [
        name for name in _candidates(folder) if format_by_suffix(Path(name)) and name not in known
    ]

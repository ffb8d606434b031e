"""Find the files of the one checkpoint in a model folder."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from streamvit.errors import Error, listing
from streamvit.formats import headers, strangers
from streamvit.formats.base import FileFormat
from streamvit.formats.registry import FILE_FORMATS, SUFFIXES, format_by_suffix
from streamvit.formats.shards import INDEX_ENDING
from streamvit.lazy.files import File
from streamvit.remote.paths import Location

NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)", re.ASCII)

_MOST_MISSING = 200
# transformers' Trainer and accelerate leave these beside the weights.
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint)"
    r"(_\d+)?\.\w+"
)
# What browsers, file managers and save_pretrained(variant=...) add to the name of a second copy.
_COPY = re.compile(
    r"( ?\(\d+\)|( -)? copy( \d+| \(\d+\))?|\.(fp|bf)\d\d)(?=\.\w+\Z)", re.IGNORECASE
)


def _candidates(folder: Location) -> list[str]:
    return sorted(
        entry.name
        for entry in folder.iterdir()
        if not (
            entry.name.startswith(".") or _TRAINER_STATE.fullmatch(entry.name) or entry.is_dir()
        )
    )


def choose_files(folder: Location) -> list[Location]:
    """An index wins over bare files, and an earlier format over a later one."""
    names = _without_copies(_candidates(folder))
    for ending in (INDEX_ENDING, ""):
        for format in FILE_FORMATS:
            found = [
                name
                for name in names
                if name.lower().endswith(ending)
                and format_by_suffix(Path(name.lower().removesuffix(ending))) is format
            ]
            if found and not (ending and _was_passed_over(format, names)):
                return _one_checkpoint(folder, found)
    if foreign := [name for name in names if name.lower().endswith(strangers.SUFFIXES)]:
        return [folder / foreign[0]]  # Reading it tells what it is.
    raise _nothing_error(folder, names)


def _without_copies(names: list[str]) -> list[str]:
    originals = {name for name in names if not _COPY.search(name)}
    return [name for name in names if name in originals or _COPY.sub("", name) not in originals]


def _was_passed_over(format: FileFormat, names: list[str]) -> bool:
    """A download of one format's weights and every JSON file brings the others' indexes too."""
    held = [(name, each) for name in names if (each := format_by_suffix(Path(name)))]
    is_absent = not any(each is format for _, each in held) and not _unfinished(names)
    return is_absent and any(re.match(rf"{each.shard_stem}(\.|-\d)", name) for name, each in held)


def _unfinished(names: Iterable[str]) -> str:
    """A sentence on the downloads among these names that have not finished, if there are any."""
    found = listing(name for name in names if name.lower().endswith(strangers.UNFINISHED))
    return found and f"A download has not finished: {found}. "


def _nothing_error(folder: Location, names: list[str]) -> Error:
    # The Hub's client keeps its unfinished files out of sight.
    hidden = [path.name for path in folder.glob(".cache/huggingface/download/*")]
    if unfinished := _unfinished([*names, *hidden]):
        return Error(f"{folder} holds no weights yet. {unfinished}Resume it, or start it again.")
    inside = sorted(
        str(path.parent)
        for pattern in ("[!.]*/*", "snapshots/*/*")
        for path in folder.glob(pattern)
        if format_by_suffix(path)
    )
    return Error(
        f"{folder} is no Orbax or distributed checkpoint, and has no index of shards and no file "
        f"ending in {', '.join(SUFFIXES)}. Name the file"
        + (f", or a folder that has one: {listing(dict.fromkeys(inside))}." if inside else ".")
    )


def _one_checkpoint(folder: Location, names: list[str]) -> list[Location]:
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
    if broken := strangers.broken_link(paths[0]):
        raise Error(broken)
    return paths


def _present(folder: Location, names: Iterable[str], whose: str) -> list[Location]:
    paths: list[Location] = []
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
            f"Files {whose} are missing: {listing(missing, _MOST_MISSING)}. "
            f"{_unfinished(_candidates(folder))}"
            + (strangers.broken_link(folder / missing[0]) or "Copy or download them.")
        )
    return paths


def read_index(index: Location) -> tuple[list[Location], Collection[str]]:
    """The shards, and the names of the tensors that they should hold."""
    file = File.at(index)
    strangers.check_downloaded(file, strangers.head_of(file))
    placed = headers.read_json(file).get("weight_map")
    if not (isinstance(placed, dict) and placed):
        raise file.damaged("it has no weight_map from tensors to shards")
    # Each once. What is no text cannot be hashed, and is refused.
    for shard in {repr(each): each for each in placed.values()}.values():
        headers.path_inside(index.parent, shard, file)
    return _present(index.parent, sorted(set(placed.values())), f"that {index} names"), placed


def other_weights(folder: Location, known: Collection[str]) -> list[str]:
    """The files of a folder, beyond those known, that a loader could take for its checkpoint."""
    return [
        name for name in _candidates(folder) if format_by_suffix(Path(name)) and name not in known
    ]

"""Find the weights of a model folder: one file, or numbered shards with an index."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path

from streamvit.checkpoint import diagnosis, side_files
from streamvit.errors import DamagedError, Error, NotFoundError, UsageError, listing
from streamvit.formats import INDEX_ENDING, FileFormat, gguf
from streamvit.formats.common import headers
from streamvit.formats.registry import FILE_FORMATS, SUFFIXES, format_by_suffix
from streamvit.io import json_documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.io.remote.paths import Location, is_listed
from streamvit.ledger import Ledger

NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)", re.ASCII)
WEIGHTS_FIELD = "transformers_weights"  # By which a config may name the file to load.

_MOST_MISSING = 200
_OF_FOLDER_FORMATS = ("_METADATA", "manifest.ocdbt", ".metadata")
# transformers' Trainer and accelerate leave these beside the weights.
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint)"
    r"(_\d+)?\.\w+"
)
# What browsers, file managers and save_pretrained(variant=...) add to the name of a second copy.
_COPY = re.compile(
    r"( ?\(\d+\)|( -)? copy( \d+| \(\d+\))?|\.(fp|bf)\d\d)(?=\.\w+\Z)", re.IGNORECASE
)
# What transformers looks for, in this order.
_LOADED = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# What loaders call a model's weights, the one that they prefer first.
STEMS = (
    *("model", "pytorch_model", "open_clip_model", "open_clip_pytorch_model"),
    *("adapter_model", "consolidated"),
)


def _candidates(folder: Location) -> list[str]:
    """List the names of a folder's files, but for hidden ones and a trainer's state."""
    shown = (path for path in folder.iterdir() if not path.name.startswith("."))
    own = (path for path in shown if not _TRAINER_STATE.fullmatch(path.name))
    return sorted(path.name for path in own if not path.is_dir())


def choose_files(folder: Location, ledger: Ledger) -> list[Location]:
    """Choose the files of a folder's checkpoint: those that transformers loads.

    Failing that, an index wins over bare files, and an earlier format over a later one.
    """
    names = _without_copies(_candidates(folder))
    if loaded := _as_transformers(folder, names, ledger):
        return _unbroken([folder / loaded])
    kinds = {name: (is_index(name), _format_of(name)) for name in names}
    for kind in product((True, False), FILE_FORMATS):
        fitting = (name for name in names if kinds[name] == kind)
        if found := [name for name in fitting if not _was_passed_over(name, names)]:
            models = [name for name in found if not name.startswith("mmproj-")]
            return _one_checkpoint(folder, _preferred(folder, models or found, ledger))
    if foreign := [name for name in names if name.lower().endswith(diagnosis.FOREIGN_SUFFIXES)]:
        return [folder / foreign[0]]  # Reading it tells what it is.
    raise _nothing_error(folder, names)


def _as_transformers(folder: Location, names: list[str], ledger: Ledger) -> str | None:
    """Name the file or index that transformers loads, of which a folder may have several."""
    held = [name for name in names if _format_of(name) and not NUMBERED.fullmatch(name)]
    found = [name for name in _LOADED if name in held and not _was_passed_over(name, names)]
    if len(held) != 1 and (named := _named_by_config(folder)):
        found = [named]
    if not found:
        return None
    chosen, index = found[0], found[0] + INDEX_ENDING
    with suppress(DamagedError):
        # The file may be one of its own index's shards, as MLX's one file is.
        if index in held and chosen in _placed(folder / index).values():
            return index
    # The same model in another format is nothing to remark on.
    rivals = (name for name in held if name != chosen and _format_of(name) is _format_of(chosen))
    if others := listing(rivals):
        ledger.note(f"Read {folder / chosen}, as transformers does, and not {others} beside it.")
    return chosen


def _preferred(folder: Location, names: list[str], ledger: Ledger) -> list[str]:
    """Choose, of several checkpoints in one format, the one with a model's usual name."""
    usual = [name for name in names if re.fullmatch(r"(pytorch_)?model\.\w+(\.index\.json)?", name)]
    if len(names) == 1 or len(usual) != 1:
        return names
    others = listing(name for name in names if name not in usual)
    ledger.note(f"Read {folder / usual[0]}, and not {others} beside it.")
    return usual


def is_index(name: str) -> bool:
    return name.lower().endswith(INDEX_ENDING)


def _format_of(name: str) -> FileFormat | None:
    """Tell by its name the format of a file, or of the shards that an index lists."""
    return format_by_suffix(Path(name.lower().removesuffix(INDEX_ENDING)))


def _named_by_config(folder: Location) -> str | None:
    path = folder / "config.json"
    name = side_files.read_if_whole(path).get(WEIGHTS_FIELD) if is_listed(path) else None
    # A program that does not know the field copies it, and names its own files as usual.
    is_there = isinstance(name, str) and headers.path_inside(folder, name, File.at(path)).is_file()
    return name if is_there else None


def _without_copies(names: list[str]) -> list[str]:
    originals = {name for name in names if not _COPY.search(name)}
    return [name for name in names if name in originals or _COPY.sub("", name) not in originals]


def _was_passed_over(index: str, names: list[str]) -> bool:
    """Is it the index of a format that was not downloaded, and came with the JSON files?"""
    if not is_index(index):
        return False
    held = [(name, each) for name in names if (each := format_by_suffix(Path(name)))]
    is_absent = not any(each is _format_of(index) for _, each in held) and not _unfinished(names)
    return is_absent and any(re.match(rf"{each.shard_stem}(\.|-\d)", name) for name, each in held)


def _unfinished(names: Iterable[str]) -> str:
    """Say which downloads among these names have not finished, if there are any."""
    found = listing(name for name in names if name.lower().endswith(diagnosis.UNFINISHED))
    return found and f"A download has not finished: {found}. "


def _nothing_error(folder: Location, names: list[str]) -> Error:
    # The Hub's client keeps its unfinished files out of sight.
    hidden = [path.name for path in folder.glob(".cache/huggingface/download/*")]
    if unfinished := _unfinished([*names, *hidden]):
        return DamagedError(
            f"{folder} holds no weights yet. {unfinished}Resume it, or start it again."
        )
    inside = sorted(
        str(path.parent)
        for pattern in ("[!.]*/*", "snapshots/*/*")
        for path in folder.glob(pattern)
        if format_by_suffix(path) or path.name in _OF_FOLDER_FORMATS
    )
    return NotFoundError(
        f"{folder} is no Orbax or distributed checkpoint, and has no index of shards and no file "
        f"ending in {', '.join(SUFFIXES)}. Name the file"
        + (f", or a folder that has one: {listing(dict.fromkeys(inside))}." if inside else ".")
    )


def _one_checkpoint(folder: Location, names: list[str]) -> list[Location]:
    """List one file, or a whole numbered series such as model-00001-of-00003.safetensors."""
    if numbered := NUMBERED.fullmatch(names[0]):
        stem, number, total, suffix = numbered.groups()
        first = min(int(number), 1)  # Some writers count from zero.
        numbers = range(first, first + int(total))
        series = (f"{stem}-{each:0{len(number)}}-of-{total}{suffix}" for each in numbers)
        paths = present(folder, series, f"of the checkpoint in {folder}")
    else:
        paths = [folder / names[0]]
    if {path.name for path in paths} != set(names):
        raise UsageError(
            f"{folder} holds more than one checkpoint: {listing(names)}. Name one of them."
        )
    return _unbroken(paths)


def _unbroken(paths: list[Location]) -> list[Location]:
    if broken := diagnosis.broken_link(paths[0]):
        raise NotFoundError(broken)
    return paths


def present(folder: Location, names: Iterable[str], whose: str) -> list[Location]:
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
        raise NotFoundError(
            f"Files {whose} are missing: {listing(missing, _MOST_MISSING)}. "
            f"{_unfinished(_candidates(folder))}"
            + (diagnosis.broken_link(folder / missing[0]) or "Copy or download them.")
        )
    return paths


def read_index(index: Location) -> tuple[list[Location], Mapping[str, str]]:
    """Read an index: its shards, and the one that should hold each tensor."""
    placed = _placed(index)
    return present(index.parent, sorted(set(placed.values())), f"that {index} names"), placed


def _placed(index: Location) -> Mapping[str, str]:
    file = File.at(index)
    diagnosis.check_downloaded(file, diagnosis.head_of(file))
    data, most = FileBytes.whole(file), limits.MOST_ENTRIES_IN_ALL
    if file.size > len('"":"",') * most:  # They are counted before they take their memory.
        count = sum(keys for key, keys in json_documents.outline(data) if key == "weight_map")
        limits.check_limit(file, "entries", count, most)
    placed: dict[str, str] = {}
    shards: dict[str, str] = {}  # Each is checked once, and held once.
    for name, shard in json_documents.members_under(data, "weight_map"):
        if not (isinstance(shard, str) and shard in shards):
            headers.path_inside(index.parent, shard, file)
        placed[name] = shards.setdefault(shard, shard)
    if not placed:
        raise file.damaged("it has no weight_map from tensors to shards")
    return placed


def other_weights(folder: Location, known: Collection[str]) -> list[str]:
    """List a folder's files, beyond those known, that a loader could take for its weights."""
    names = (name for name in _candidates(folder) if name not in known)
    return [name for name in names if format_by_suffix(Path(name)) not in (None, gguf.FORMAT)]


def has_model(folder: Location) -> bool:
    """Does the folder have weights under a name that loaders know?"""
    known = re.compile(rf"({'|'.join(STEMS)})(-\d+-of-\d+)?\.\w+")
    return any(map(known.fullmatch, other_weights(folder, ())))


def holds_weights(name: str) -> bool:
    is_foreign = name.lower().endswith((*diagnosis.FOREIGN_SUFFIXES, INDEX_ENDING))
    return bool(is_foreign or format_by_suffix(Path(name)) or _TRAINER_STATE.fullmatch(name))

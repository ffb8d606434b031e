"""FSDP 1 and 2, where each rank has given its state dict to torch.save, as verl has them do."""

import re
from collections.abc import Sequence
from itertools import chain

from streamvit.checkpoint.ranks import series
from streamvit.checkpoint.ranks.pieces import Gathered
from streamvit.checkpoint.ranks.series import JUST_THIS_PIECE, NUMBER, Series, Whole
from streamvit.errors import DamagedError, Error, UsageError, listing
from streamvit.formats import Share, torch
from streamvit.formats.common import pickles
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger

WEIGHTS = "pytorch_model_fsdp_0"
RANK_IN_NAME = rf"(.*rank[_-]?){NUMBER}((?:\D.*)?\.(?:pt|pth|bin))"

_LAST_NUMBER = rf"(.*\D|){NUMBER}(\D*)"
_VERL = re.compile(rf"(?:model|optim|extra_state)_world_size_{NUMBER}_rank_{NUMBER}\.pt")
_NOT_THE_MODEL = re.compile(r"optim|sched|rng|random|extra_state")
_STEPS = ("step", "global_step", "global_steps", "iteration", "epoch")


def distributed_in(folder: Location) -> Location | None:
    """Find the folder of weights that transformers' Trainer keeps beside the config."""
    return folder / WEIGHTS if (folder / WEIGHTS).is_dir() else None


def actor_in(folder: Location, ledger: Ledger) -> Location | None:
    """Find the folder in which a step of verl's keeps the model that it trains."""
    actor = folder / "actor"
    if not (actor.is_dir() and any(_VERL.fullmatch(path.name) for path in actor.iterdir())):
        return None
    ledger.note(f"Read {actor}. For another of the step's models, name its folder.")
    return actor


def join(folder: Location, names: Sequence[str], ledger: Ledger) -> Whole | None:
    if sizes := sorted({int(found[1]) for found in map(_VERL.fullmatch, names) if found}):
        if len(sizes) > 1:
            raise UsageError(
                f"{folder} holds the files of runs on {sizes[0]} and on {sizes[1]} ranks. "
                "Name a file of the run that you want."
            )
        files = Series(folder, f"model_world_size_{sizes[0]}_rank_", ".pt")
        return _join(folder, files.paths(max(sizes[0], 1)), ledger)
    ranked = [found for name in names if (found := re.fullmatch(RANK_IN_NAME, name))]
    models = {found.group(1, 3): found[0] for found in ranked if not _NOT_THE_MODEL.match(found[0])}
    # A file that is named is read as any other is, and then joined for its content.
    if len(names) > 1 and len(models) == 1:
        path = folder / next(iter(models.values()))
        if any(entry.share for entry in series.open_torch(path).entries()):
            return join_series(path, ledger)
    return None


def join_series(path: Location, ledger: Ledger) -> Whole:
    """Join the ranks of one file that is known to hold divided tensors."""
    found = re.fullmatch(RANK_IN_NAME, path.name) or re.fullmatch(_LAST_NUMBER, path.name)
    shares = [entry.share() for entry in series.open_torch(path).entries() if entry.share]
    ranks = max((share.ranks for share in shares), default=1)
    if ranks == 1:
        return _join(path.parent, [path], ledger)
    if not found:
        raise Error(
            f"{path} is one of the files of {ranks} ranks, and its name has no number by which to "
            f"find the others. Name them as rank_0.pt, rank_1.pt and so on. {JUST_THIS_PIECE}"
        )
    # In a name such as "rank_12", only another file can show whether the numbers are padded.
    is_padded = (path.parent / f"{found[1]}{0:0{len(found[2])}}{found[3]}").is_file()
    digits = len(found[2]) if is_padded or found[2].startswith("0") else 1
    files = Series(path.parent, found[1], found[3], digits)
    # A mesh may be a part of the job, so its size is only the least that the job had.
    return _join(path.parent, files.paths(max([ranks, *(n + 1 for n in files.present())])), ledger)


def _join(folder: Location, paths: Sequence[Location], ledger: Ledger) -> Whole:
    gathered = Gathered(folder, ledger)
    steps, names = {}, {}
    for path in paths:
        contents = series.open_torch(path)
        entries, top = contents.entries(), pickles.items_of(contents.root) or {}
        gathered.add(path, entries)
        steps[path] = next((top[key] for key in _STEPS if type(top.get(key)) is int), None)
        divided = [entry for entry in entries if entry.share]
        names[path] = hash(frozenset(entry.keys for entry in divided))
        if len(paths) > 1 and not divided:
            raise Error(
                f"{path} is one of the files of {len(paths)} ranks, and its tensors do not say how "
                f"they are divided. Save the model with a sharded state dict. {JUST_THIS_PIECE}"
            )
    series.check_alike("their step", steps)
    series.check_alike("their tensors' names", {path: (each,) for path, each in names.items()})
    _check_ranks(gathered, paths)
    if flat := [".".join(keys) for keys in gathered.held if "_flat_param" in "".join(keys[-1:])]:
        raise Error(
            f"{folder} holds FSDP's LOCAL_STATE_DICT, whose {listing(flat)} has lost the "
            "names and shapes of the weights. Load it into the model, and save a "
            "SHARDED_STATE_DICT or a FULL_STATE_DICT."
        )
    ledger.note(f"Joined the pieces of {len(paths)} ranks.")
    beside = folder / "huggingface"
    return Whole(torch.FORMAT, [*gathered.entries()], paths, beside if beside.is_dir() else folder)


def _check_ranks(gathered: Gathered, paths: Sequence[Location]) -> None:
    """Refuse a file that another rank wrote, or a job with another number of ranks."""
    numbers = {path: rank for rank, path in enumerate(paths)}
    for path, share in chain.from_iterable(each.items() for each in gathered.held.values()):
        if not isinstance(share, Share):
            continue
        if share.ranks > len(paths) or (len(paths) > 1 and share.rank not in (None, numbers[path])):
            whose = "a rank" if share.rank is None else f"rank {share.rank}"
            raise DamagedError(
                f"{path} should be the file of rank {numbers[path]} of {len(paths)}, but {whose} "
                f"of {share.ranks} wrote it. Copy the right one."
            )

"""Join the files that the ranks of a training job saved, so that no piece passes for the whole.

Each trainer has a module, which knows its files by their names and gives the entries of one model.
"""

import re
from collections.abc import Sequence

from streamvit.checkpoint import folders
from streamvit.checkpoint.ranks import deepspeed, distributed_safetensors, fsdp, meta
from streamvit.checkpoint.ranks.series import JUST_THIS_PIECE, Whole
from streamvit.errors import Error
from streamvit.formats import Entry
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger


def join(path: Location, ledger: Ledger, config: Location | None) -> Whole | None:
    """Join the ranks of a trainer's folder, or of a file named as a rank's. None for any other."""
    if not path.is_dir():
        folder, names = path.parent, [path.name]
    elif folders.has_model(path):
        return None
    else:
        step = None if folders.other_weights(path, ()) else deepspeed.latest_step(path)
        folder = step or fsdp.actor_in(path, ledger) or path
        names = sorted(each.name for each in folder.iterdir())
    return (
        deepspeed.join(folder, names, ledger)
        or meta.join(folder, names, ledger)
        or distributed_safetensors.join(folder, names, ledger, config)
        or fsdp.join(folder, names, ledger)
    )


def join_by_content(path: Location, entries: Sequence[Entry], ledger: Ledger) -> Whole | None:
    """Join the ranks of a file whose content, and not its name, shows that it is one's."""
    for share in (entry.share() for entry in entries if entry.share):
        if share.shape is not None:
            return fsdp.join_series(path, ledger)
        if any(any(piece.corner) for piece in share.pieces):
            raise Error(
                f"{path} is one rank's piece of a distributed checkpoint. Put it beside the "
                f"others, under its name of shard-N-model-N-of-N.safetensors. {JUST_THIS_PIECE}"
            )
    if any(entry.share for entry in entries) and not path.name.startswith("model"):
        ledger.doubt(
            "partial-source",
            f"{path} was saved by torch.distributed.checkpoint under another name, which alone "
            "would show if it is the first of several ranks' pieces. Put it beside any others, "
            "under its name of shard-N-model-N-of-N.safetensors.",
        )
    if found := re.fullmatch(fsdp.RANK_IN_NAME, path.name):
        firsts = (f"{found[1]}{rank:0{len(found[2])}}{found[3]}" for rank in (0, 1))
        if all((path.parent / name).is_file() for name in firsts):
            ledger.doubt(
                "partial-source",
                f"{path} is one of several ranks' files, and does not say how they fit together. "
                "It is the whole model only if each rank had a copy of that.",
            )
    return None

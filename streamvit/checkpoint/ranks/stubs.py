"""Tell a model that was saved without gathering its weights, so that it never passes for the whole.

Under ZeRO 3 and FSDP, a rank's model has an empty tensor in the place of a weight that it does not
hold. `save_pretrained` writes those as they are.
"""

from collections.abc import Sequence
from contextlib import suppress

from streamvit.checkpoint.ranks import deepspeed, fsdp
from streamvit.checkpoint.ranks.series import JUST_THIS_PIECE
from streamvit.checkpoint.weights import shape_of
from streamvit.errors import Error, NotFoundError, listing
from streamvit.formats import Entry
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.boxes import Shape


def ranks_behind(
    folder: Location, saved: Location, entries: Sequence[Entry], ledger: Ledger
) -> Location | None:
    """Find the folder of the ranks' files, if the model that is saved beside them is a stub."""
    ranks = fsdp.distributed_in(folder)
    if not (ranks or deepspeed.has_steps(folder)):
        return None
    are_empty = (_is_empty("".join(entry.keys), shape_of(entry)) for entry in entries)
    if any(entry.make_array for entry in entries) and not any(are_empty):
        deepspeed.mention_masters(folder, ledger)
        return None
    with suppress(NotFoundError):  # The stub is the better cause to give.
        ranks = ranks or deepspeed.latest_step(folder)
    if ranks:
        ledger.note(f"Read {ranks}, since {saved} was saved without gathering the weights.")
    return ranks


def refuse(path: Location, entries: Sequence[Entry], weights: Sequence[Tensor]) -> None:
    """Refuse a stub whose ranks were not found."""
    tops = {entry.keys[0] for entry in entries if entry.keys}
    if {"param_shapes", "ds_version"} & tops and any(each.shape == (0,) for each in weights):
        raise Error(
            f"{path} is one piece of a checkpoint of DeepSpeed's ZeRO, whose weights lie in the "
            "files of all its ranks. Name the folder that DeepSpeed wrote, with its files under "
            f"their own names. {JUST_THIS_PIECE}"
        )
    if empty := listing((each.name for each in weights if _is_empty(each.name, each.shape)), 3):
        raise Error(
            f"{path} is a stub: it has no values for {empty}, as when ZeRO 3 or FSDP saves a model "
            "without gathering it. Name the trainer's folder that has the ranks' files, in "
            f"global_stepN/ or {fsdp.WEIGHTS}/. To convert it as it is, give --key ."
        )


def _is_empty(name: str, shape: Shape | None) -> bool:
    """Is it a stub's weight? A whole model may have an empty buffer, or a layer of no rows."""
    return shape == (0,) and name.endswith("weight")

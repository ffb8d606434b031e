"""What the usual keys of a training checkpoint mean. In doubt, more is kept rather than less."""

import re
from collections.abc import Sequence
from contextlib import suppress

from streamvit.errors import Error
from streamvit.formats.base import Entry, Keys

# In the order of preference: the trained weights before their moving average.
_CLEAR = ("state_dict", "model", "module", "model_state_dict", "params", "model_state")
_VAGUE = ("net", "network", "weights", "target", "train_state", "state")
_AVERAGED = ("state_dict_ema", "model_ema", "ema_state_dict", "ema", "params_ema", "ema_params")
_WRAPPERS = (*_CLEAR, *_VAGUE, *_AVERAGED)

_BESIDE_PARAMS = {"batch_stats", "model_state", "state"}  # The rest of a JAX model.
_ONLY_WEIGHTS_BELOW = {"params", "batch_stats", "state_dict"}
_TRAINING_BRANCH = re.compile(
    r"(\w+_)?(optim|optimi[sz]er)s?([_A-Z\d]\w*)?|opt(_\w+)?|(lr_)?schedulers?(_\w+)?"
    r"|(grad_|amp_|loss_)?scaler(_state\w*)?"
)
_RANDOM_STATE = re.compile(r"(\w+_)?rngs?(_\w+)?")


def training_state(entries: Sequence[Entry]) -> set[Keys]:
    """The keys of the entries that belong to an optimizer, a scheduler or a generator."""
    if all(len(entry.keys) <= 1 for entry in entries):
        return set()
    torch_optimizers = {
        entry.keys[: entry.keys.index("param_groups")]
        for entry in entries
        if "param_groups" in entry.keys
    }

    def is_training_state(keys: Keys) -> bool:
        for depth, key in enumerate(keys):
            if key in _ONLY_WEIGHTS_BELOW:
                return False
            if _RANDOM_STATE.fullmatch(key):
                return True
            if key == "state" and keys[:depth] in torch_optimizers:
                return True
            # Flax's old optimizers held the weights, as their "target".
            below = keys[depth + 1 :]
            if _TRAINING_BRANCH.fullmatch(key) and below and below[0] != "target":
                return True
        return False

    return set(filter(is_training_state, (entry.keys for entry in entries)))


def find_wrapper(tensors: Sequence[Entry], is_tree: bool, depth: int = 0) -> Keys:
    """The keys to go down, from `depth` on, to reach the weights."""
    branches: dict[str, list[Entry]] = {}
    for tensor in tensors:
        if len(tensor.keys) > depth:
            branches.setdefault(tensor.keys[depth], []).append(tensor)
    nested = [key for key, inside in branches.items() if len(inside[0].keys) > depth + 1]

    key = next((key for key in _WRAPPERS if key in nested), None)
    if key is None:
        # A branch that stands alone, such as DCP's "app", may have a wrapper in it. In a tree it
        # is as likely to be the model's own.
        if (
            len(branches) != 1
            or not nested
            or (is_tree and not _TRAINING_BRANCH.fullmatch(nested[0]))
        ):
            return ()
        below = find_wrapper(tensors, is_tree, depth + 1)
        return below and (nested[0], *below)

    for neighbour, inside in branches.items():
        if key == "params" and neighbour in _BESIDE_PARAMS:
            return ()
        # In a tree, "model" beside "lm_head" is a part of the model. Beside a clear wrapper of
        # torch's there may be anything, but a dotted name shows that this is the state dict.
        may_be_a_part = is_tree or key in _VAGUE or "." in neighbour
        if (
            may_be_a_part
            and neighbour not in (*_WRAPPERS, "key")
            and not all(map(_is_scalar, inside))
        ):
            return ()
    return (key, *find_wrapper(branches[key], is_tree, depth + 1))


def _is_scalar(entry: Entry) -> bool:
    with suppress(Error):
        return entry.describe is not None and entry.describe().shape == ()
    return False

"""Choose the weights among all that a training checkpoint holds, by --key or by its usual keys.

In doubt, more is kept rather than less.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from math import prod

from streamvit.errors import DamagedError, Error, UsageError, listing
from streamvit.formats import Entry, Keys, TextArrayError
from streamvit.io import limits
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import DType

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
# MindSpore's optimizers put these before a weight's name, and big_vision has its clock.
_FLAT_BRANCHES = {
    *("moment1", "moment2", "moments", "vhat", "adam_m", "adam_v", "lamb_m", "lamb_v", "accum"),
    *("stat", "mean_square", "mean_grad", "moment", "accu_grads", "fp32_params", "chrono"),
}
# The numbers that trainers and moving averages keep as floats. Only its name tells such a one
# from a weight, such as logit_scale.
_FLOAT_STATE = re.compile(
    r"global_step|learning_rate\w*|momentum|beta[12](_power)?|(epoch|step)_num|(loss_scale|scale_sense)"
    r"|(current|last_overflow)_iterator_step|global_batch_size|initted|step|(ema_)?decay"
)
# CLIP's and SigLIP's own numbers, whatever their type. The tables have rules for them.
_OF_THE_MODEL = re.compile(r"logit_\w+|\w+_(size|length|resolution)")
_VALUE_HEAD = re.compile(r"(.*\.)?v_head\.summary\.(weight|bias)")  # TRL's.


def choose_weights(
    source: str, entries: Sequence[Entry], key: str | None, is_tree: bool, ledger: Ledger
) -> tuple[list[Tensor], str]:
    """Pick the weights among the entries, and return them with the prefix that they lose.

    `key` is that prefix, or "." to take all. Without one, a wrapper is sought.
    """
    depth = max((len(entry.keys) for entry in entries), default=0)
    limits.check_limit(source, "levels of nesting", depth, limits.MOST_DEPTH)
    separator = "/" if is_tree else "."
    training = _training_state(entries) if key is None else set()
    weights = [entry for entry in entries if entry.make_array and entry.keys not in training]
    wrapper = _find_wrapper(weights, is_tree) if key is None else ()
    taken = separator.join(wrapper) if key is None else key.strip("./")

    tensors, not_weights, beside = [], [], []
    for entry in entries:
        full_name = separator.join(entry.keys)
        name = _without_prefix(full_name, taken)
        if name is None or entry.keys[: len(wrapper)] != wrapper:
            beside.append(_branch(entry.keys, wrapper, separator))
            if entry.make_array:
                ledger.left_out[full_name] = f"outside {taken!r}"
        elif entry.make_array and entry.keys in training:
            ledger.left_out[full_name] = "training state"
        elif array := _array(entry):
            limits.check_name(source, name)
            name = name if entry.keys else "tensor"  # A file that is one bare tensor.
            origins = entry.keys if entry.keys == (name,) else (name,)  # It spares the memory.
            tensors.append(Tensor(name, array, origins, blocks=entry.blocks))
        else:
            not_weights.append(name)
    if not tensors:
        raise _nothing_error(source, entries if len(not_weights) < len(entries) else (), taken)
    names = Counter(tensor.name for tensor in tensors)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise DamagedError(
            f"{source} holds more than one tensor named {listing(repeated)}. "
            "Check that all of it comes from one checkpoint."
        )

    if taken:
        others = listing(dict.fromkeys(beside), most=12) if key is None else ""
        ledger.note(
            f"Took the weights under {taken!r}"
            + (f", and not {others}. Use --key to choose." if others else ".")
        )
    if not_weights:
        ledger.note(
            f"What is not a weight is not carried over: {listing(dict.fromkeys(not_weights))}."
        )
    ledger.read.extend(tensors)
    return tensors, taken


def without_training_state(tensors: Iterable[Tensor], ledger: Ledger) -> Iterator[Tensor]:
    """Drop what only the training needs, where no nesting sets that apart."""
    for tensor in tensors:
        if _is_training_state(tensor):
            ledger.drop(tensor, "training state")
        elif _VALUE_HEAD.fullmatch(tensor.name):
            ledger.drop(tensor, "a value head, which only reinforcement learning uses")
            ledger.note("The value head is dropped, so the output is the policy alone.")
        else:
            yield tensor


def _is_training_state(tensor: Tensor) -> bool:
    first, *below = re.split(r"[./]", tensor.name)
    if below:
        is_branch = _TRAINING_BRANCH.fullmatch(first) or first in _FLAT_BRANCHES
        return bool(is_branch) and below[0] != "target"
    # A whole number cannot be trained, so one that belongs to no layer is a counter or a flag.
    is_whole = "int" in tensor.dtype or tensor.dtype is DType.BOOL
    is_counter = is_whole and prod(tensor.shape) == 1 and not _OF_THE_MODEL.fullmatch(first)
    return is_counter or bool(_FLOAT_STATE.fullmatch(first))


def _array(entry: Entry) -> Array | None:
    try:
        return entry.make_array() if entry.make_array else None
    except TextArrayError:
        return None


def _without_prefix(name: str, prefix: str) -> str | None:
    """Take a prefix off a name, with either separator. None if the name lacks it."""
    if not prefix:
        return name
    fits = name.replace("/", ".").startswith(prefix.replace("/", ".") + ".")
    return name[len(prefix) + 1 :] if fits else None


def _branch(keys: Keys, wrapper: Keys, separator: str) -> str:
    """Join the keys as far as the one at which they leave the wrapper."""
    depth = next((n for n in range(len(wrapper)) if keys[: n + 1] != wrapper[: n + 1]), len(keys))
    return separator.join(keys[: depth + 1])


def _nothing_error(source: str, entries: Sequence[Entry], taken: str) -> Error:
    heads = dict.fromkeys(entry.keys[0] for entry in entries if entry.make_array and entry.keys)
    if not heads:
        return Error(f"{source} holds no tensors. Check that it is the file with the weights.")
    where = f"under {taken!r}" if taken else "but training state"
    return UsageError(
        f"{source} holds no tensors {where}. It has some under {listing(heads, most=12)}: "
        "choose with --key, or take all with --key ."
    )


def _training_state(entries: Sequence[Entry]) -> set[Keys]:
    """Find the keys of the entries of an optimizer, a scheduler or a generator."""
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


def _find_wrapper(tensors: Sequence[Entry], is_tree: bool, depth: int = 0) -> Keys:
    """Find the keys to go down, from `depth` on, to reach the weights."""
    if all(len(tensor.keys) <= depth + 1 for tensor in tensors):
        return ()
    branches: dict[str, list[Entry]] = {}
    for tensor in tensors:
        if len(tensor.keys) > depth:
            branches.setdefault(tensor.keys[depth], []).append(tensor)
    nested = [key for key, inside in branches.items() if len(inside[0].keys) > depth + 1]

    key = next((key for key in _WRAPPERS if key in nested), None)
    if key is None:
        # A branch that stands alone, such as DCP's "app", may have a wrapper in it. In a tree it
        # is as likely to be the model's own.
        is_alone = len(branches) == 1 and nested
        if not is_alone or (is_tree and not _TRAINING_BRANCH.fullmatch(nested[0])):
            return ()
        below = _find_wrapper(tensors, is_tree, depth + 1)
        return below and (nested[0], *below)

    for neighbour, inside in branches.items():
        if key == "params" and neighbour in _BESIDE_PARAMS:
            return ()
        # In a tree, "model" beside "lm_head" is a module of the model. Beside a clear wrapper of
        # torch's there may be anything, but a dotted name shows that this is the state dict.
        may_be_a_module = is_tree or key in _VAGUE or "." in neighbour
        is_unknown = neighbour not in (*_WRAPPERS, "key")
        if may_be_a_module and is_unknown and any(shape_of(each) != () for each in inside):
            return ()
    return (key, *_find_wrapper(branches[key], is_tree, depth + 1))


def shape_of(entry: Entry) -> Shape | None:
    """Give an entry's shape, or None if it is no tensor that can be read."""
    with suppress(Error):
        return entry.make_array().shape if entry.make_array else None
    return None

"""Choose the weights among all that a training checkpoint holds."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamvit.errors import Error, listing
from streamvit.formats import headers
from streamvit.formats.base import Entry, Keys
from streamvit.tensor import Tensor

# In the order of preference: the trained weights before their moving average. Flax's old
# optimizers held the weights, as their "target".
_WRAPPERS = [
    tuple(path.split("/"))
    for line in (
        "state_dict model module model_state_dict model_state params net network weights",
        "target train_state state optimizer/target opt/target",
        "state_dict_ema model_ema ema_state_dict ema params_ema ema_params",
    )
    for path in line.split()
]
_TRAINING_STATE = re.compile(
    r"(\w+_)?(optim|optimi[sz]ers?|opt_state|schedulers?|scaler|rngs?)(_\w+)?|opt"
)
_COUNTERS = ("step", "global_step", "epoch")


@dataclass(frozen=True)
class Selection:
    tensors: Sequence[Tensor]
    left_out: Mapping[str, str]  # Tensors, each with the reason.
    notes: Sequence[str]


def select(source: str, entries: Sequence[Entry], key: str | None, is_tree: bool) -> Selection:
    """`key` is a prefix of the names to take, or "." for all. Without one, a wrapper is sought."""
    separator = "/" if is_tree else "."
    wrapper = _find_wrapper(entries, is_tree) if key is None else ()
    taken = separator.join(wrapper) if key is None else key.strip("./")

    tensors, left_out, not_weights, beside = [], {}, [], []
    for entry in entries:
        full_name = separator.join(entry.keys)
        name = _without_prefix(full_name, taken)
        if name is None or entry.keys[: len(wrapper)] != wrapper:
            beside.append(_branch(entry.keys, wrapper, separator))
            if entry.describe:
                left_out[full_name] = f"outside {taken!r}"
        elif entry.describe is None:
            not_weights.append(name)
        elif key is None and _is_training_state(entry.keys[len(wrapper) :]):
            left_out[full_name] = "training state"
        else:
            headers.check_name(source, name)
            name = name if entry.keys else "tensor"  # A file that is one bare tensor.
            tensors.append(Tensor(name, entry.describe(), (name,)))
    if not tensors:
        raise _nothing_error(source, entries, taken)
    names = Counter(tensor.name for tensor in tensors)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Error(
            f"{source} holds more than one tensor named {listing(repeated)}. "
            "Check that all of it comes from one checkpoint."
        )

    notes = []
    if taken:
        others = listing(dict.fromkeys(beside), most=12) if key is None else ""
        notes.append(
            f"Took the weights under {taken!r}"
            + (f", and not {others}. Use --key to choose." if others else ".")
        )
    if not_weights:
        notes.append(
            f"What is not a weight is not carried over: {listing(dict.fromkeys(not_weights))}."
        )
    return Selection(tensors, left_out, notes)


def _without_prefix(name: str, prefix: str) -> str | None:
    """Either separator will do in a prefix."""
    if not prefix:
        return name
    fits = name.replace("/", ".").startswith(prefix.replace("/", ".") + ".")
    return name[len(prefix) + 1 :] if fits else None


def _branch(keys: Keys, wrapper: Keys, separator: str) -> str:
    """The keys as far as the one at which they leave the wrapper."""
    depth = next((n for n in range(len(wrapper)) if keys[: n + 1] != wrapper[: n + 1]), len(keys))
    return separator.join(keys[: depth + 1])


def _is_training_state(keys: Keys) -> bool:
    return len(keys) > 1 and _TRAINING_STATE.fullmatch(keys[0]) is not None


def _find_wrapper(entries: Sequence[Entry], is_tree: bool) -> Keys:
    paths = [entry.keys for entry in entries if entry.describe and entry.keys]
    found: Keys = ()
    while wrapper := _next_wrapper(paths, is_tree):
        found += wrapper
        paths = [path[len(wrapper) :] for path in paths if _is_under(path, wrapper)]
    return found


def _next_wrapper(paths: Sequence[Keys], is_tree: bool) -> Keys:
    heads = {path[0] for path in paths}
    # In a tree, "model" beside "lm_head", or "params" beside "batch_stats", is a part of the
    # model. So is a branch of a state dict whose other entries have dotted names.
    bookkeeping = {*_COUNTERS, *(wrapper[0] for wrapper in _WRAPPERS)}
    strangers = {head for head in heads - bookkeeping if not _TRAINING_STATE.fullmatch(head)}
    if strangers if is_tree else any("." in head for head in strangers):
        return ()
    candidates = (wrapper for wrapper in _WRAPPERS if wrapper[0] in heads)
    return next((each for each in candidates if any(_is_under(path, each) for path in paths)), ())


def _is_under(path: Keys, wrapper: Keys) -> bool:
    return len(path) > len(wrapper) and path[: len(wrapper)] == wrapper


def _nothing_error(source: str, entries: Sequence[Entry], taken: str) -> Error:
    heads = dict.fromkeys(entry.keys[0] for entry in entries if entry.describe and entry.keys)
    if not heads:
        return Error(f"{source} holds no tensors. Check that it is the file with the weights.")
    where = f"under {taken!r}" if taken else "but training state"
    return Error(
        f"{source} holds no tensors {where}. It has some under {listing(heads, most=12)}: "
        "choose with --key, or take all with --key ."
    )

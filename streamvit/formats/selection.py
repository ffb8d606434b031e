"""Choose the weights among all that a training checkpoint holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamvit.errors import Error, listing
from streamvit.formats import headers, wrappers
from streamvit.formats.base import Entry, Keys, TextArrayError
from streamvit.lazy.arrays import Array
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Selection:
    tensors: Sequence[Tensor]
    left_out: Mapping[str, str]  # Tensors, each with the reason.
    notes: Sequence[str]
    wrapper: str  # The prefix that the names have lost.


def select(source: str, entries: Sequence[Entry], key: str | None, is_tree: bool) -> Selection:
    """`key` is a prefix of the names to take, or "." for all. Without one, a wrapper is sought."""
    depth = max((len(entry.keys) for entry in entries), default=0)
    headers.check_limit(source, "levels of nesting", depth, headers.MOST_DEPTH)
    separator = "/" if is_tree else "."
    training = wrappers.training_state(entries) if key is None else set()
    weights = [entry for entry in entries if entry.describe and entry.keys not in training]
    wrapper = wrappers.find_wrapper(weights, is_tree) if key is None else ()
    taken = separator.join(wrapper) if key is None else key.strip("./")

    tensors, left_out, not_weights, beside = [], {}, [], []
    for entry in entries:
        full_name = separator.join(entry.keys)
        name = _without_prefix(full_name, taken)
        if name is None or entry.keys[: len(wrapper)] != wrapper:
            beside.append(_branch(entry.keys, wrapper, separator))
            if entry.describe:
                left_out[full_name] = f"outside {taken!r}"
        elif entry.describe and entry.keys in training:
            left_out[full_name] = "training state"
        elif array := _array(entry):
            headers.check_name(source, name)
            name = name if entry.keys else "tensor"  # A file that is one bare tensor.
            tensors.append(Tensor(name, array, (name,)))
        else:
            not_weights.append(name)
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
    return Selection(tensors, left_out, notes, taken)


def _array(entry: Entry) -> Array | None:
    try:
        return entry.describe() if entry.describe else None
    except TextArrayError:
        return None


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


def _nothing_error(source: str, entries: Sequence[Entry], taken: str) -> Error:
    heads = dict.fromkeys(entry.keys[0] for entry in entries if entry.describe and entry.keys)
    if not heads:
        return Error(f"{source} holds no tensors. Check that it is the file with the weights.")
    where = f"under {taken!r}" if taken else "but training state"
    return Error(
        f"{source} holds no tensors {where}. It has some under {listing(heads, most=12)}: "
        "choose with --key, or take all with --key ."
    )

"""Find the tensor of the base that each change of an adapter is for.

An adapter has the names that a model has in memory, and the base those on disk.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from streamvit.checkpoint import quantisation
from streamvit.checkpoint.adapters import Adapter, Change
from streamvit.dialects.names import Names
from streamvit.errors import Error, listing, nearest
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import CASTABLE

_NUMBER = re.compile(r"\d+")
_MOST_PARTS = 8


def place(adapter: Adapter, names: Names) -> dict[str, Change]:
    """By the base's name, or by its own where the base has none."""
    shift = _shift(adapter, names)
    placed: dict[str, Change] = {}
    for change in adapter.changes:
        name = names.find(shift(change.name)) or names.find(change.name) or change.name
        if placed.setdefault(name, change) is not change:
            raise Error(
                f"In {adapter}, both {placed[name].origin!r} and {change.origin!r} are for "
                f"{name!r}. Check that it was trained on this base."
            )
    return placed


def _shift(adapter: Adapter, names: Names) -> Callable[[str], str]:
    """A whole model has a part under a prefix, such as "transformer." or "text_model."."""
    wanted = [change.name for change in adapter.changes]

    def found(shift: Callable[[str], str]) -> int:
        return sum(bool(names.find(shift(name))) for name in wanted)

    theirs = _prefixes(wanted)[0]
    shifts: list[Callable[[str], str]] = [str, lambda name: name.removeprefix(theirs)]
    unprefixed = max(shifts, key=found)
    counts = {prefix: found(prefix.__add__) for prefix in _prefixes(names.own)}
    most = max(counts.values())
    if found(unprefixed) >= most:
        return unprefixed
    fitting = [prefix for prefix in counts if counts[prefix] == most]
    return _part_of(adapter, fitting).__add__


def _prefixes(names: Iterable[str]) -> list[str]:
    counts = Counter(name.partition(".")[0] + "." for name in names)
    return [prefix for prefix, _ in counts.most_common(_MOST_PARTS)]


def _part_of(adapter: Adapter, prefixes: list[str]) -> str:
    """Two towers have the same names inside. peft notes the class, such as CLIPTextModel."""
    noted = adapter.config.get("auto_mapping")
    trained = str(noted.get("base_model_class")) if isinstance(noted, dict) else ""
    named = [each for each in prefixes if each.partition("_")[0] in trained.lower()]
    if len(named or prefixes) > 1:
        raise Error(
            f"The names in {adapter} fit under each of {listing(prefixes)} in the base. Take out "
            "the part that it was trained on with --part and --target hf, and merge into that."
        )
    return (named or prefixes)[0]


def check_fit(
    adapter: Adapter, changes: Mapping[str, Change], base: Mapping[str, Tensor], ledger: Ledger
) -> None:
    homeless = [
        change
        for name, change in changes.items()
        if name not in base and not (change.is_saved_module and "saved" in change.parts)
    ]
    packed = (name for name in changes if name in base and base[name].dtype not in CASTABLE)
    if (homeless or any(packed)) and (what := quantisation.describe(base.values())):
        remedy = "Add --dequantize." if "quantised" in what else "Name the base model first."
        raise Error(f"The base holds {what}, into which {adapter} cannot be merged. {remedy}")
    if homeless:
        closest = nearest(homeless[0].name, base, cutoff=0)
        raise Error(
            f"The base has no place for {listing((each.origin for each in homeless), 3)} of "
            f"{adapter}. Its nearest name is {closest!r}. Check that the adapter was trained on "
            "this base. If that was in the names of transformers and these are others, convert "
            "the base with --target hf first."
        )
    if _is_for_all_blocks(adapter):
        adapted = {_NUMBER.sub("", name) for name, each in changes.items() if "A" in each.parts}
        spared = (name for name in base if name not in changes and _NUMBER.sub("", name) in adapted)
        if names := listing(spared, 3):
            ledger.warn(
                f"By its config, {adapter} is for every block, and it has nothing for {names}. "
                "Check that it was trained on this base."
            )


def _is_for_all_blocks(adapter: Adapter) -> bool:
    targets, get = adapter.config.get("target_modules"), adapter.config.get
    is_narrowed = get("layers_to_transform") is not None or get("exclude_modules")
    return isinstance(targets, list) and not is_narrowed and not _NUMBER.search(str(targets))

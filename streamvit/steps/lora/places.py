"""Find where in the base each change of an adapter goes."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from streamvit.checkpoint.adapters.changes import Adapter, Change
from streamvit.errors import Error, listing, nearest
from streamvit.models import patterns
from streamvit.quantization import recognition
from streamvit.steps.lora import experts
from streamvit.steps.lora.base import Base, Changes, Place, Spread, Tensors
from streamvit.steps.lora.pieces import Pieces
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import CASTABLE

_MOST_PREFIXES = 8

Shift = Callable[[str], str]


def place(base: Base, pieces: Pieces) -> tuple[Changes, list[tuple[Change, Spread]]]:
    """Sort the changes into those for one tensor, which the base may lack, and the spread ones."""
    adapter, shift = base.adapter, _shift(base)

    def find(change: Change) -> Place | None:
        return base.find(shift(change.name)) or base.find(change.name)

    found = [_reading(change, find, pieces, adapter) for change in adapter.changes]
    stacks = [
        (each, pieces.shape_of(at), isinstance(at, Spread) or bool(base.names.rule_of(at)))
        for each, at in found
        if at and experts.is_stacked(each)
    ]
    if experts.are_transposed(stacks, adapter):
        found = [(experts.transposed(change), at) for change, at in found]

    by_name: dict[str, Change] = {}
    spread: dict[str, tuple[Change, Spread]] = {}
    for change, at in found:
        if isinstance(at, Spread):
            other = spread[change.name][0] if change.name in spread else None
            spread[change.name] = _together(other, change, change.name, adapter), at
        else:
            name = at or base.name_for(change.name)
            by_name[name] = _together(by_name.get(name), change, name, adapter)
    return by_name, [*spread.values()]


def _reading(
    change: Change, find: Callable[[Change], Place | None], pieces: Pieces, adapter: Adapter
) -> tuple[Change, Place | None]:
    """Choose, among the parameters that the factors may be for, the one whose shape they have."""
    found = [(each, at) for each in (change, *change.rivals) if (at := find(each))]
    if len(found) < 2:
        return found[0] if found else (change, None)
    fitting = [(each, at) for each, at in found if _fits(each, pieces.shape_of(at))]
    if len(fitting) > 1:
        raise Error(
            f"{change.origin!r} in {adapter} fits each of "
            f"{listing(each.name for each, _ in fitting)}, and does not say which it is for. "
            "Merge this one with peft's merge_and_unload."
        )
    return (fitting or found)[0]


def _fits(change: Change, shape: Shape) -> bool:
    return sorted(experts.sides_of(change)) == sorted(shape[-2:])


def _together(earlier: Change | None, change: Change, name: str, adapter: Adapter) -> Change:
    """Join a parameter and its factors, which a raw state dict has under different names."""
    if earlier is None:
        return change
    factors, whole = (earlier, change) if earlier.has_factors else (change, earlier)
    if whole.by_role.keys() != {"base"} or "base" in factors.by_role:
        raise Error(
            f"In {adapter}, both {earlier.origin!r} and {change.origin!r} are for {name!r}. Check "
            "that it was trained on this base."
        )
    return replace(factors, by_role={**factors.by_role, **whole.by_role})


def _shift(base: Base) -> Shift:
    """Find the prefix, such as "text_model.", that only one side has in its names."""
    wanted = [[each.name for each in (change, *change.rivals)] for change in base.adapter.changes]

    def found(shift: Shift) -> int:
        return sum(any(base.find(shift(name)) for name in names) for names in wanted)

    if found(str) == len(wanted):
        return str
    theirs = _prefixes(names[0] for names in wanted)[0]
    shifts: list[Shift] = [str, lambda name: name.removeprefix(theirs)]
    unprefixed = max(shifts, key=found)
    rules = base.spelling.rules if base.spelling else ()
    ours = [*_prefixes(base.names.own), *_prefixes(patterns.spell(r.pattern, {}) for r in rules)]
    counts = {prefix: found(prefix.__add__) for prefix in dict.fromkeys(ours)}
    most = max(counts.values())
    if found(unprefixed) >= most:
        return unprefixed
    fitting = [prefix for prefix in counts if counts[prefix] == most]
    return _part_of(base.adapter, fitting).__add__


def _prefixes(names: Iterable[str]) -> list[str]:
    counts = Counter(name.partition(".")[0] + "." for name in names)
    return [prefix for prefix, _ in counts.most_common(_MOST_PREFIXES)]


def _part_of(adapter: Adapter, prefixes: list[str]) -> str:
    """Choose between towers with the same names by the class that peft notes, as CLIPTextModel."""
    trained = adapter.training.model_class.lower()
    named = [each for each in prefixes if each.partition("_")[0] in trained]
    if len(named or prefixes) > 1:
        raise Error(
            f"The names in {adapter} fit under each of {listing(prefixes)} in the base. Take out "
            "the part that it was trained on with --part and --target hf, and merge into that."
        )
    return (named or prefixes)[0]


def check_fit(adapter: Adapter, changes: Changes, tensors: Tensors) -> None:
    """Refuse a change that the base has no tensor of floats for, unless it is a new module."""
    homeless = [
        change
        for name, change in changes.items()
        if name not in tensors and not (change.is_saved_module and "saved" in change.by_role)
    ]
    if homeless or any(tensors[name].dtype not in CASTABLE for name in changes.keys() & tensors):
        check_not_quantized(adapter, tensors)
    if homeless:
        closest = nearest(homeless[0].name, tensors, cutoff=0)
        raise Error(
            f"The base has no place for {listing((each.origin for each in homeless), 3)} of "
            f"{adapter}. Its nearest name is {closest!r}. Either the adapter was trained on "
            "another base, or streamvit does not know how its library names this one in memory. "
            "In that case, merge it with that library."
        )


def check_not_quantized(adapter: Adapter, tensors: Tensors) -> None:
    if what := recognition.summary_of(tensors.values()):
        bundles = recognition.find_bundles(tensors.values())
        is_adapter = bundles and all(bundle.is_adapter for bundle in bundles)
        remedy = "Name the base model first." if is_adapter else "Add --dequantize."
        raise Error(f"The base holds {what}, into which {adapter} cannot be merged. {remedy}")

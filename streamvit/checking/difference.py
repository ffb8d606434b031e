"""Compare any two checkpoints: by name, or where their dialects differ, as canonical models."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from streamvit.checking.comparison import Comparison, Side, compare_sides
from streamvit.dialects import positions
from streamvit.dialects.catalogue import Catalogue, tables_of
from streamvit.dialects.model import Model
from streamvit.dialects.reading import Hints, Reading, read_model
from streamvit.dialects.recipes import catalogue_with
from streamvit.dialects.recognition import recognise
from streamvit.engine.budget import MemoryUse
from streamvit.engine.progress import OnProgress
from streamvit.errors import Error, listing
from streamvit.formats.sources import Source, open_source
from streamvit.lazy.deviation import Tolerance
from streamvit.options import ResourceOptions
from streamvit.remote.paths import Location
from streamvit.tensor import Tensor
from streamvit.values import parse_location, parse_tolerance


def diff(
    a: str,
    b: str,
    on_progress: OnProgress,
    *,
    atol: float,
    rtol: float,
    key: Sequence[str] | None,
    recipe: str | None,
    max_memory: str | None,
    threads: int | None,
) -> Comparison:
    paths = [parse_location("checkpoint", each) for each in (a, b)]
    tolerance = Tolerance(parse_tolerance("--atol", atol), parse_tolerance("--rtol", rtol))
    catalogue = catalogue_with(recipe)
    resources = ResourceOptions.parse(max_memory, threads)
    earlier = MemoryUse.now()
    sources = _open(paths, key or [])
    notes = [f"{source.path}: {note}" for source in sources for note in _remarks(source)]
    tensors = [source.tensors for source in sources]
    first_names, second_names = map(_names, sources)
    if first_names != second_names:
        try:
            first, second = (_read(source, catalogue) for source in sources)
        except Error as error:
            if first_names.isdisjoint(second_names) or all(
                _is_known(s, catalogue) for s in sources
            ):
                notes.append(f"Compared by name, as they cannot be compared as models. {error}")
        else:
            if _are_spelled_differently(first, second):
                tensors = [_canonical(first, second), _canonical(second, first)]
                notes += _notes(first, second)

    one, other = (Side(str(path), each) for path, each in zip(paths, tensors, strict=True))
    comparison = compare_sides(one, other, tolerance, resources, earlier, on_progress)
    return replace(comparison, notes=notes)


def _open(paths: Sequence[Location], keys: Sequence[str]) -> list[Source]:
    """Two that hold the same things are compared whole, moving average and optimizer included."""
    if len(keys) > len(paths):
        raise Error("Give --key once for both checkpoints, or twice: first A's, and then B's.")
    if keys:
        return [open_source(paths[0], keys[0]), open_source(paths[1], keys[-1])]
    sources = [open_source(path, None) for path in paths]
    if any(source.left_out or source.wrapper for source in sources):
        with suppress(Error):
            first, second = (open_source(path, ".") for path in paths)
            if _names(first) == _names(second):
                return [first, second]
    return sources


def _names(source: Source) -> set[str]:
    return {tensor.name for tensor in source.tensors}


def _remarks(source: Source) -> list[str]:
    left_out = f"Not compared: {listing(source.left_out)}."
    return [*source.notes, *[left_out] * bool(source.left_out)]


def _is_known(source: Source, catalogue: Catalogue) -> bool:
    try:
        return bool(recognise(sorted(_names(source)), tables_of(catalogue)))
    except Error:
        return False


def _read(source: Source, catalogue: Catalogue) -> Reading:
    hints = Hints(source.read_config(), {}, None, allow_unmapped=True, allow_absent_parts=False)
    return read_model(source.tensors, tables_of(catalogue), hints)


def _are_spelled_differently(first: Reading, second: Reading) -> bool:
    ours, theirs = first.model.tensors, second.model.tensors
    shared = ours.keys() & theirs.keys()
    return not shared or any(ours[name].origins != theirs[name].origins for name in shared)


def _canonical(reading: Reading, other: Reading) -> Sequence[Tensor]:
    """Under the names of the larger model, where one is a part of the other."""
    model = _with_the_fewer_rows(reading, other)
    prefixes = [key for key, part in other.model.kind.parts.items() if part == model.kind.name]
    prefix = prefixes[0] if prefixes else ""
    tensors = [replace(tensor, name=prefix + name) for name, tensor in model.tensors.items()]
    taken = {tensor.name for tensor in tensors}
    return tensors + [
        replace(tensor, name=f"{tensor.name} (no rule)") if tensor.name in taken else tensor
        for tensor in (*reading.kept, *reading.unmapped)
    ]


def _with_the_fewer_rows(reading: Reading, other: Reading) -> Model:
    """Some dialects add a prefix token's position embedding to the token itself."""
    ours, theirs = (
        each.model.facts.get(f"{each.model.kind.tower}prefix_rows", -1) for each in (reading, other)
    )
    if ours > theirs >= 0:
        with suppress(Error):
            return positions.with_prefix_rows(reading.model, theirs)
    return reading.model


def _notes(first: Reading, second: Reading) -> list[str]:
    notes = [f"Compared a {first.table} with a {second.table}, under streamvit's own names."]
    if dropped := [tensor.name for each in (first, second) for tensor, _ in each.dropped]:
        notes.append(f"Left out as no weights: {listing(dropped)}.")
    return notes

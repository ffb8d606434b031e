"""Compare two checkpoints, in names, shapes, dtypes and values.

Tensors are paired by name or, where the two dialects differ, as those of canonical models.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.documents import documents_of
from streamvit.checkpoint.source import open_source
from streamvit.dialects.catalogue import Catalogue, tables_of
from streamvit.dialects.detect import Hints, find_model
from streamvit.dialects.misfit import Misfit, trial
from streamvit.dialects.read import Detected, read
from streamvit.dialects.recognise import recognise_names
from streamvit.engine.budget import MemoryUse, choose_budget
from streamvit.engine.loop import OnProgress, fill
from streamvit.engine.sinks.comparison import ComparisonSink, Deviation, Tolerance
from streamvit.errors import Error, UsageError, listing
from streamvit.io.remote.paths import Location
from streamvit.jobs.report import ShapeCheck
from streamvit.ledger import Ledger
from streamvit.models import positions
from streamvit.models.model import Model
from streamvit.options import Options
from streamvit.options.values import parse_location
from streamvit.quantization.floats import by_value
from streamvit.tensor import Tensor
from streamvit.tensor.boxes import Shape


@dataclass(frozen=True, kw_only=True)
class Difference:
    name: str
    origins: tuple[str, str]  # What each side calls it.
    values: int
    differing: int
    absolute_error: float
    relative_error: float
    nans: tuple[int, int]
    infinities: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `diff` and `verify`. docs/checking.md explains the fields."""

    first: str
    second: str
    same: bool
    tensors_compared: int = 0
    only_in_first: Sequence[str] = ()
    only_in_second: Sequence[str] = ()
    shapes: Mapping[str, tuple[Shape, Shape]]
    dtypes: Mapping[str, tuple[str, str]]
    differences: Sequence[Difference] = ()  # The worst first.
    not_finite: Sequence[str] = ()
    faults: Sequence[str] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()  # Of the conversion that `verify` holds the output against.


@dataclass(frozen=True)
class Side:
    label: str
    tensors: Sequence[Tensor]


def compare_sides(
    first: Side,
    second: Side,
    tolerance: Tolerance,
    options: Options,
    earlier: MemoryUse,
    on_progress: OnProgress,
) -> Comparison:
    """Compare the tensors of one name. Two dtypes are no difference where the values agree."""
    shapes = ShapeCheck.of(first.tensors, second.tensors)
    unpaired = {*shapes.extra, *shapes.misshapen}
    ours = [tensor for tensor in first.tensors if tensor.name not in unpaired]
    theirs = _partners(ours, second.tensors)
    budget = choose_budget(options.max_memory, options.threads, earlier, ours, theirs)
    sink = ComparisonSink(ours, theirs, tolerance, budget)
    fill(sink, budget, on_progress)
    measured = [((ours[at], theirs[at]), each) for at, each in sink.deviations.items()]
    differences = [_difference(pair, each) for pair, each in measured if each.differing]
    pairs = zip(ours, theirs, strict=True)
    return Comparison(
        first=first.label,
        second=second.label,
        same=shapes.holds and not (differences or sink.damage),
        tensors_compared=len(ours),
        only_in_first=shapes.extra,
        only_in_second=shapes.missing,
        shapes=shapes.misshapen,
        dtypes={a.name: (a.dtype, b.dtype) for a, b in pairs if a.dtype is not b.dtype},
        differences=sorted(differences, key=_badness, reverse=True),
        not_finite=[pair[0].name for pair, each in measured if any(each.nans + each.infinities)],
        faults=sorted(sink.damage),
    )


def _partners(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[Tensor]:
    by_name = {tensor.name: tensor for tensor in theirs}
    return [by_name[tensor.name] for tensor in ours]


def _difference(pair: tuple[Tensor, Tensor], deviation: Deviation) -> Difference:
    first, second = pair
    return Difference(
        name=first.name,
        origins=(first.origin, second.origin),
        values=first.nbytes // first.dtype.size,
        differing=deviation.differing,
        absolute_error=deviation.absolute,
        relative_error=deviation.relative,
        nans=deviation.nans,
        infinities=deviation.infinities,
    )


def _badness(difference: Difference) -> tuple[bool, float]:
    counts = (difference.nans, difference.infinities)
    return any(first != second for first, second in counts), difference.absolute_error


def diff(
    a: str,
    b: str,
    keys: Sequence[str],
    tolerance: Tolerance,
    options: Options,
    on_progress: OnProgress,
) -> Comparison:
    paths = [parse_location("checkpoint", each) for each in (a, b)]
    earlier, ledger = MemoryUse.now(), Ledger()
    first, second = (_in_floats(each, ledger) for each in _open(paths, keys, ledger))
    ours, theirs = first.tensors, second.tensors
    if _names(first) != _names(second):
        ours, theirs = _as_models(first, second, options.catalogue, ledger) or (ours, theirs)
    sides = Side(first.name, ours), Side(second.name, theirs)
    comparison = compare_sides(*sides, tolerance, options, earlier, on_progress)
    return replace(comparison, notes=ledger.notes)


def _open(paths: Sequence[Location], keys: Sequence[str], ledger: Ledger) -> list[Checkpoint]:
    """Open both checkpoints: whole, with any optimizer, if they hold the same things."""
    if len(keys) > len(paths):
        raise UsageError("Give --key once for both checkpoints, or twice: first A's, and then B's.")

    def open_both(*keys: str | None) -> list[tuple[Checkpoint, Ledger]]:
        sides = zip(paths, (keys[0], keys[-1]), (Ledger(), Ledger()), strict=True)
        return [(open_source(path, key, own), own) for path, key, own in sides]

    opened = open_both(*keys) if keys else open_both(None)
    if not keys and any(own.left_out or source.wrapper for source, own in opened):
        with suppress(Error):
            (first, _), (second, _) = whole = open_both(".")
            opened = whole if _names(first) == _names(second) else opened
    for source, own in opened:
        if own.left_out:
            own.note(f"Not compared: {listing(own.left_out)}.")
        ledger.note(*(f"{source.name}: {note}" for note in own.notes))
    return [source for source, _ in opened]


def _in_floats(source: Checkpoint, ledger: Ledger) -> Checkpoint:
    if any(tensor.blocks for tensor in source.tensors):
        ledger.note(f"{source.name}: Its quantized tensors are compared by their values.")
    return by_value(source)


def _names(source: Checkpoint) -> set[str]:
    return {tensor.name for tensor in source.tensors}


def _as_models(
    first: Checkpoint, second: Checkpoint, catalogue: Catalogue, ledger: Ledger
) -> tuple[Sequence[Tensor], Sequence[Tensor]] | None:
    """Put both in canonical form. None where their own names serve better."""
    ours, theirs = _model_of(first, catalogue), _model_of(second, catalogue)
    if isinstance(ours, Misfit) or isinstance(theirs, Misfit):
        misfit = next(each for each in (ours, theirs) if isinstance(each, Misfit))
        is_known = (_is_known(each, catalogue) for each in (first, second))
        if _names(first).isdisjoint(_names(second)) or all(is_known):
            ledger.note(f"Compared by name, as they cannot be compared as models. {misfit.refusal}")
        return None
    if not _are_spelled_differently(ours.model, theirs.model):
        return None
    both = (
        _canonical(first, ours, theirs.model, ledger),
        _canonical(second, theirs, ours.model, ledger),
    )
    ledger.note(f"Compared a {ours.table} with a {theirs.table}, under streamvit's own names.")
    if ledger.dropped:
        ledger.note(f"Left out as no weights: {listing(ledger.dropped)}.")
    return both


def _model_of(source: Checkpoint, catalogue: Catalogue) -> Detected | Misfit:
    documents = trial(lambda: documents_of(source, Ledger()))
    if isinstance(documents, Misfit):  # A damaged config does not stop a comparison by name.
        return documents
    return find_model(source.tensors, tables_of(catalogue, source.tensors), Hints(documents))


def _is_known(source: Checkpoint, catalogue: Catalogue) -> bool:
    tables = tables_of(catalogue, source.tensors)
    return recognise_names(sorted(_names(source)), tables, {}).is_known


def _are_spelled_differently(first: Model, second: Model) -> bool:
    ours, theirs = first.headers, second.headers
    shared = ours.keys() & theirs.keys()
    return not shared or any(ours[name].origin != theirs[name].origin for name in shared)


def _canonical(source: Checkpoint, found: Detected, other: Model, ledger: Ledger) -> list[Tensor]:
    """List the canonical tensors, named as the other model's if this is a part of it."""
    aside: list[Tensor] = []
    model, tensors = found.model, list(read(source.tensors, found, aside, ledger))
    # Some dialects add a prefix token's position embedding to the token itself.
    ours, theirs = model.of_tower("prefix_rows"), other.of_tower("prefix_rows")
    if None not in (ours, theirs) and ours > theirs:
        with suppress(Error):
            fewer = positions.with_prefix_rows(model, theirs)
            tensors = list(positions.move_prefix_rows(tensors, model, fewer))
    prefix = next(
        (key for key, part in other.family.parts.items() if part.name == model.family.name), ""
    )
    tensors = [replace(tensor, name=prefix + tensor.name) for tensor in tensors]
    taken = {tensor.name for tensor in tensors}
    return tensors + [
        replace(tensor, name=f"{tensor.name} (no rule)") if tensor.name in taken else tensor
        for tensor in aside
    ]

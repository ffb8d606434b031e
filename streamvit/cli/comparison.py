"""What `verify` and `diff` print."""

from collections.abc import Iterator

from streamvit.checking.comparison import Comparison, Difference
from streamvit.cli.folding import fold
from streamvit.cli.tables import Row, print_rows, print_table, show_names, show_shape

_MOST_DIFFERENCES = 10


def print_comparison(comparison: Comparison) -> None:
    if worst := comparison.differences[:_MOST_DIFFERENCES]:
        heading = ("Worst", "differing", "absolute", "relative", "NaNs", "infinities")
        print_table(heading, [_cells(each) for each in worst])
    print_rows(_rows(comparison))


def _cells(difference: Difference) -> Row:
    return (
        difference.name,
        f"{difference.differing:,} of {difference.values:,}",
        f"{difference.absolute_error:.3g}",
        f"{difference.relative_error:.3g}",
        *(f"{one:,} | {other:,}" for one, other in (difference.nans, difference.infinities)),
    )


def _rows(comparison: Comparison) -> Iterator[Row]:
    for label, names in [
        (comparison.first, comparison.only_in_first),
        (comparison.second, comparison.only_in_second),
    ]:
        if names:
            folded = [name for (name,), _ in fold((name,) for name in names)]
            yield "Only in", f"{label}: {show_names(folded)}"
    shapes = ((name, *map(show_shape, pair)) for name, pair in comparison.shapes.items())
    dtypes = ((name, *pair) for name, pair in comparison.dtypes.items())
    for label, rows in [("Shapes", shapes), ("Dtypes", dtypes)]:
        if lines := [f"{name} ({one} | {other})" for (name, one, other), _ in fold(rows)]:
            yield label, show_names(lines)
    if comparison.not_finite:
        yield "NaN, inf", show_names(comparison.not_finite)
    yield from (("Fault", fault) for fault in comparison.faults)
    yield from (("Note", note) for note in comparison.notes)
    yield (
        "Same" if comparison.same else "Different",
        f"{comparison.first} and {comparison.second}: the values of "
        f"{len(comparison.differences):,} of {comparison.tensors_compared:,} tensors differ",
    )

"""What each command prints on stdout, unless it is asked for JSON."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from streamvit.batch.run import BatchReport, Outcome
from streamvit.cli.printing import Row, fold, print_table, show_names, show_shape
from streamvit.jobs.diff import Comparison, Difference
from streamvit.jobs.inspect import Inspection
from streamvit.jobs.list_targets import Targets
from streamvit.jobs.report import Report, ShapeCheck, Trace
from streamvit.sizes import show_size

_MOST_DIFFERENCES = 10
_MOST_CHANGED = 3


def print_summary(report: Report) -> None:
    if report.plan:
        _print_plan(report.plan, report)
    print_table(_summary_rows(report))


def _print_plan(plan: Trace, report: Report) -> None:
    fates = (
        (each.name, each.fate, ", ".join(each.outputs) or str(each.reason)) for each in plan.sources
    )
    print_table([row for row, _ in fold(fates)], ("Source", "fate", "into"))
    origins = (
        (
            each.name,
            f"{each.dtype} {show_shape(each.shape)}",
            "generated" if each.name in report.generated else ", ".join(each.origins),
        )
        for each in plan.outputs
    )
    print_table([row for row, _ in fold(origins)], ("Output", "type", "from"))


def _summary_rows(report: Report) -> Iterator[Row]:
    read_as = f", {report.model} in {report.source_dialect} names" if report.model else ""
    own_names = "names edited" if report.renamed else "names unchanged"
    written_as = f"in {report.target} names" if report.target else own_names
    files = f", {len(report.files)} files" if len(report.files) > 1 else ""
    yield "Read", f"{report.source} ({report.source_format}{read_as})"
    yield (
        "Output" if report.plan else "Wrote",
        f"{report.output} ({report.format}{files}, {written_as})",
    )

    counts = {
        "unchanged": report.unchanged,
        "renamed": report.renamed,
        "fused": report.fused,
        "split": report.split,
        "merged": report.merged,
        "generated": len(report.generated),
        "dropped": len(report.dropped),
        "cast": report.cast,
    }
    always = ("renamed", "fused", "generated", "dropped")
    fates = ", ".join(f"{n:,} {fate}" for fate, n in counts.items() if n or fate in always)
    yield "Tensors", f"{report.tensors_read:,} in, {report.tensors_written:,} out: {fates}"

    yield from _by_reason("Generated", report.generated)
    yield from _changed_rows(report.changed)
    yield from _by_reason("Dropped", report.dropped)
    yield from _by_reason("Kept", dict.fromkeys(report.kept_unmapped, "no rule knows it"))
    size, peak = show_size(report.bytes_written), show_size(report.peak_memory)
    if report.plan:
        yield "Cost", f"{size}, with a peak memory of up to {peak}. Nothing was written."
    else:
        yield "Cost", f"{size} in {report.seconds:.1f} s, peak memory {peak}"
    if report.bytes_resumed:
        yield "Resumed", f"after {show_size(report.bytes_resumed)} that an earlier run had written"
    if report.like:
        yield from _like_rows(report.like)
    yield from _side_file_rows(report.side_files)
    yield from _by_reason("Omitted", report.omitted)
    yield from (("Note", note) for note in report.notes if note not in report.warnings)
    if not (sys.stdout.isatty() and sys.stderr.isatty()):  # Or they stand just above.
        yield from (("Warning", warning) for warning in report.warnings)


def _side_file_rows(fates: Mapping[str, str]) -> Iterator[Row]:
    for fate in ("copied", "rewritten"):
        if names := [name for name, each in fates.items() if each == fate]:
            yield fate.capitalize(), show_names(names)
    left = {name: each for name, each in fates.items() if each not in ("copied", "rewritten")}
    yield from _by_reason("Left", {name: left[name] for name in left if not name.startswith(".")})


def _changed_rows(changes: Mapping[str, str]) -> Iterator[Row]:
    """Give one row for each kind of change. One that many tensors have is counted, not listed."""
    groups = defaultdict(list)
    for name, hows in changes.items():
        for how in hows.split("; "):
            groups[how].append(name)
    for how, names in groups.items():
        shown = show_names(names) if len(names) <= _MOST_CHANGED else f"{len(names):,} tensors"
        yield "Changed", f"{shown} ({how})"


def _by_reason(label: str, reasons: Mapping[str, str]) -> Iterator[Row]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    for reason, names in groups.items():
        yield label, f"{show_names(names)} ({reason})"


def _like_rows(like: ShapeCheck) -> Iterator[Row]:
    if like.holds:
        yield "Like", "the same names and shapes"
    for label, names in [("Missing", like.missing), ("Extra", like.extra)]:
        yield from ((label, name) for (name,), _ in fold((name,) for name in names))
    misshapen = ((name, *map(show_shape, shapes)) for name, shapes in like.misshapen.items())
    for (name, found, expected), _ in fold(misshapen):
        yield "Misshapen", f"{name} would be {found}, and not {expected}"


def print_inspection(inspection: Inspection) -> None:
    headers = ((each.name, each.dtype, show_shape(each.shape)) for each in inspection.tensors)
    rows = [(*row, str(count)) for row, count in sorted(fold(headers))]
    print_table(rows, ("Tensor", "dtype", "shape", "count"))
    print_table(_inspection_rows(inspection))


def _inspection_rows(inspection: Inspection) -> Iterator[Row]:
    yield "Source", f"{inspection.source} ({inspection.format})"
    if (
        inspection.model
        and inspection.model == inspection.model_type
        and not inspection.architecture
    ):
        yield "Model", f"{inspection.model}, as its config says"
    elif inspection.model:
        is_other = inspection.model_type not in (None, inspection.model)
        kind = f" ({inspection.model_type})" if is_other else ""
        yield "Model", f"{inspection.model}{kind} in {inspection.dialect} names"
    else:
        yield "Model", "none that streamvit knows, so it converts only with its names unchanged"
    for part, facts in inspection.architecture.items():
        yield f"  {part}", ", ".join(_facts(facts))
    if inspection.quantisation:
        yield "Holds", inspection.quantisation
    dtypes = ", ".join(f"{count:,} {dtype}" for dtype, count in inspection.dtypes.items())
    yield "Tensors", f"{len(inspection.tensors):,}: {dtypes}"
    yield "Size", f"{inspection.parameters:,} parameters in {show_size(inspection.bytes)}"
    if inspection.left_out:
        yield "Left out", show_names(list(inspection.left_out))
    for note in inspection.notes:
        yield "Note", note


def _facts(facts: Mapping[str, Any]) -> Iterator[str]:
    for name, value in facts.items():
        if isinstance(value, list | tuple):
            yield f"{name} {value[0]}x{value[1]}"
        elif value is not None or name == "heads":
            yield f"{name} {value or 'unknown'}"


def print_comparison(comparison: Comparison) -> None:
    if worst := comparison.differences[:_MOST_DIFFERENCES]:
        heading = ("Worst", "differing", "absolute", "relative", "NaNs", "infinities")
        print_table([_difference_cells(each) for each in worst], heading)
    print_table(_comparison_rows(comparison))


def _difference_cells(difference: Difference) -> Row:
    return (
        difference.name,
        f"{difference.differing:,} of {difference.values:,}",
        f"{difference.absolute_error:.3g}",
        f"{difference.relative_error:.3g}",
        *(f"{one:,} | {other:,}" for one, other in (difference.nans, difference.infinities)),
    )


def _comparison_rows(comparison: Comparison) -> Iterator[Row]:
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


def print_batch(report: BatchReport) -> None:
    heading = ("Output", "status", "tensors", "dropped", "generated", "size", "time")
    print_table([_outcome_cells(outcome) for outcome in report.jobs], heading)
    counts = {"converted": report.converted, "planned": report.planned, "skipped": report.skipped}
    tally = [f"{count:,} {status}" for status, count in counts.items() if count]
    failures = [f"{job.output or job.source}: {job.error}" for job in report.jobs if job.error]
    total = f"{', '.join([*tally, f'{report.failed:,} failed'])}, in {report.seconds:.1f} s"
    print_table([*(("Failed", failure) for failure in failures), ("Jobs", total)])


def _outcome_cells(outcome: Outcome) -> Row:
    if (report := outcome.report) is None:
        return outcome.output or outcome.source, outcome.status, *[""] * 5
    counts = report.tensors_written, len(report.dropped), len(report.generated)
    cost = show_size(report.bytes_written), f"{report.seconds:.1f} s"
    return outcome.output, outcome.status, *(f"{count:,}" for count in counts), *cost


def print_targets(listed: Targets) -> None:
    dialects: list[Row] = []
    for dialect in listed["dialects"]:
        models = ", ".join(dialect["models"]) + _read_only(dialect)
        dialects.append((dialect["name"], f"{dialect['summary']} [{models}]".strip()))
        for setting in dialect["settings"]:
            values = "|".join(setting["choices"] or ["..."])
            default = f" By default {setting['default']}" if setting["default"] else ""
            dialects.append(("", f"--set {setting['name']}={values}: {setting['help']}{default}"))
    print("Dialects, for --target and --source")
    print_table(dialects)
    print("\nFormats, for --format")
    print_table(
        (format["name"], (" ".join(format["suffixes"]) or "a folder") + _read_only(format))
        for format in listed["formats"]
    )


def _read_only(entry: dict[str, Any]) -> str:
    return "" if entry["writable"] else "; read only"

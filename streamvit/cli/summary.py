"""The closing summary of a run, and the plan of a dry one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from streamvit.cli.folding import fold
from streamvit.cli.tables import Row, print_rows, print_table, show_names, show_shape
from streamvit.likeness import Likeness
from streamvit.report import Report, Trace
from streamvit.sizes import show_size


def print_summary(report: Report) -> None:
    if report.plan:
        _print_plan(report.plan, report)
    print_rows(_rows(report))


def _print_plan(plan: Trace, report: Report) -> None:
    fates = (
        (each.name, each.fate, ", ".join(each.outputs) or str(each.reason)) for each in plan.sources
    )
    print_table(("Source", "fate", "into"), [row for row, _ in fold(fates)])
    origins = (
        (
            each.name,
            f"{each.dtype} {show_shape(each.shape)}",
            "generated" if each.name in report.generated else ", ".join(each.origins),
        )
        for each in plan.outputs
    )
    print_table(("Output", "type", "from"), [row for row, _ in fold(origins)])


def _rows(report: Report) -> Iterator[Row]:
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
        "generated": len(report.generated),
        "dropped": len(report.dropped),
        "cast": report.cast,
    }
    always = ("renamed", "fused", "generated", "dropped")
    fates = ", ".join(f"{n:,} {fate}" for fate, n in counts.items() if n or fate in always)
    yield "Tensors", f"{report.tensors_read:,} in, {report.tensors_written:,} out: {fates}"

    yield from _by_reason("Generated", report.generated)
    yield from _by_reason("Changed", report.changed)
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
        yield from _likeness(report.like)
    for note in report.notes:
        yield "Note", note


def _by_reason(label: str, reasons: Mapping[str, str]) -> Iterator[Row]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    for reason, names in groups.items():
        yield label, f"{show_names(names)} ({reason})"


def _likeness(likeness: Likeness) -> Iterator[Row]:
    if likeness.holds:
        yield "Like", "the same names and shapes"
    for label, names in [("Missing", likeness.missing), ("Extra", likeness.extra)]:
        yield from ((label, name) for (name,), _ in fold((name,) for name in names))
    misshapen = ((name, *map(show_shape, shapes)) for name, shapes in likeness.misshapen.items())
    for (name, found, expected), _ in fold(misshapen):
        yield "Misshapen", f"{name} would be {found}, and not {expected}"

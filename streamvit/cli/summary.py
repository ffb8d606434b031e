"""The closing summary, on stdout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text

from streamvit.cli.streams import printable
from streamvit.report import Report
from streamvit.sizes import show_size

_MOST_NAMES = 8


def print_summary(report: Report) -> None:
    console = Console()
    if not console.is_terminal:  # Whole lines, so that a log can be searched.
        for label, line in _rows(report):
            print(f"{label:9}  {printable(line)}")
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, line in _rows(report):
        table.add_row(label, Text(printable(line)))
    console.print(table)


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    read_as = f", {report.model} in {report.source_dialect} names" if report.model else ""
    own_names = "names edited" if report.renamed else "names unchanged"
    written_as = f"in {report.target} names" if report.target else own_names
    files = f", {len(report.files)} files" if len(report.files) > 1 else ""
    yield "Read", f"{report.source} ({report.source_format}{read_as})"
    yield "Wrote", f"{report.output} ({report.format}{files}, {written_as})"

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
    yield "Cost", f"{size} in {report.seconds:.1f} s, peak memory {peak}"
    for note in report.notes:
        yield "Note", note


def _by_reason(label: str, reasons: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    for reason, names in groups.items():
        rest = len(names) - _MOST_NAMES
        more = f" and {rest:,} more, which --json lists" if rest > 0 else ""
        yield label, f"{', '.join(names[:_MOST_NAMES])}{more} ({reason})"

"""What `inspect` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from streamvit.checking.inspection import Inspection
from streamvit.cli.folding import fold
from streamvit.cli.tables import Row, print_rows, print_table, show_names, show_shape
from streamvit.sizes import show_size


def print_inspection(inspection: Inspection) -> None:
    headers = ((each.name, each.dtype, show_shape(each.shape)) for each in inspection.tensors)
    rows = [(*row, str(count)) for row, count in sorted(fold(headers))]
    print_table(("Tensor", "dtype", "shape", "count"), rows)
    print_rows(_rows(inspection))


def _rows(inspection: Inspection) -> Iterator[Row]:
    yield "Source", f"{inspection.source} ({inspection.format})"
    if inspection.model:
        yield "Model", f"{inspection.model} in {inspection.dialect} names"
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

"""The report of a conversion: what the ledger says of it, and what it cost."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from streamvit.checkpoint.source import open_source
from streamvit.dialects.catalogue import tables_of
from streamvit.errors import UsageError, listing
from streamvit.io.remote.paths import Location
from streamvit.ledger import Fate, Ledger
from streamvit.output.conversion import Conversion
from streamvit.steps import ties
from streamvit.tensor import Tensor
from streamvit.tensor.boxes import Shape


@dataclass(frozen=True)
class ShapeCheck:
    """One set of tensors held against another, by names and shapes alone."""

    missing: Sequence[str]
    extra: Sequence[str]
    misshapen: Mapping[str, tuple[Shape, Shape]]  # As found, and as expected.

    @classmethod
    def of(cls, found: Sequence[Tensor], expected: Sequence[Tensor]) -> Self:
        ours = {tensor.name: tensor.shape for tensor in found}
        theirs = {tensor.name: tensor.shape for tensor in expected}
        return cls(
            missing=[name for name in theirs if name not in ours],
            extra=[name for name in ours if name not in theirs],
            misshapen={
                name: (shape, theirs[name])
                for name, shape in ours.items()
                if theirs.get(name, shape) != shape
            },
        )

    @property
    def holds(self) -> bool:
        return not (self.missing or self.extra or self.misshapen)

    def insist(self, pattern: object) -> None:
        faults = {"lack": self.missing, "add": self.extra, "differ in the shape of": self.misshapen}
        if found := [f"{fault} {listing(names)}" for fault, names in faults.items() if names]:
            raise UsageError(
                f"Beside {pattern}, the output would {', and '.join(found)}. Add --dry-run to list "
                "them all, and check --target, --image-size and the other options."
            )


@dataclass(frozen=True)
class Origin:
    """Where a tensor of the output comes from."""

    name: str
    dtype: str
    shape: Shape
    origins: Sequence[str]
    file: str | None  # An empty tensor of Orbax has none.


@dataclass(frozen=True)
class Trace:
    sources: Sequence[Fate]
    outputs: Sequence[Origin]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `convert`. `--json` prints these fields, and docs/python.md explains them."""

    source: str
    source_format: str
    source_dialect: str | None
    model: str | None
    output: str
    format: str
    target: str | None
    files: Sequence[str]
    tensors_read: int
    tensors_written: int
    unchanged: int
    renamed: int
    fused: int
    split: int
    cast: int
    generated: Mapping[str, str]
    changed: Mapping[str, str]
    dropped: Mapping[str, str]
    kept_unmapped: Sequence[str]
    bytes_written: int
    seconds: float
    peak_memory: int
    notes: Sequence[str]
    warnings: Sequence[str] = ()
    side_files: Mapping[str, str] = field(default_factory=dict)
    omitted: Mapping[str, str] = field(default_factory=dict)
    merged: int = 0
    bytes_resumed: int = 0
    like: ShapeCheck | None = None
    plan: Trace | None = None  # Only of a dry run.


def report_of(conversion: Conversion, like: ShapeCheck | None, resumed: int, peak: int) -> Report:
    options, ledger, output = conversion.options, conversion.ledger, conversion.output
    counts, read_as = ledger.counts(), conversion.read_as
    return Report(
        source=conversion.source.name,
        source_format=conversion.source.format,
        source_dialect=read_as.dialect if read_as else None,
        model=read_as.family.name if read_as else None,
        output=str(output.path),
        format=output.format.name,
        target=options.target.name if options.target else None,
        files=[str(output.path_of(file.name)) for file in conversion.plan],
        tensors_read=len(ledger.read) + len(ledger.left_out),
        tensors_written=len(ledger.written),
        unchanged=counts["unchanged"],
        renamed=counts["renamed"],
        fused=counts["fused"],
        split=counts["split"],
        cast=counts["cast"],
        generated=ledger.generated,
        changed=ledger.changed,
        dropped=ledger.not_written,
        kept_unmapped=ledger.kept_unmapped,
        bytes_written=sum(file.size for file in conversion.plan),
        seconds=round(time.monotonic() - conversion.started, 3),
        peak_memory=peak,
        notes=ledger.notes,
        warnings=ledger.warnings,
        side_files=ledger.side_files,
        omitted={str(trait): reason for trait, reason in ledger.omitted.items()},
        merged=len(ledger.merged),
        bytes_resumed=resumed,
        like=like,
        plan=_trace(conversion) if options.dry_run else None,
    )


def _trace(conversion: Conversion) -> Trace:
    files = {
        placement.tensor.name: str(conversion.output.path_of(file.name))
        for file in conversion.plan
        if file.name in conversion.files.weights
        for placement in file.placements
    }
    origins = [
        Origin(each.name, each.dtype, each.shape, each.origins, files.get(each.name))
        for each in conversion.ledger.written
    ]
    return Trace(list(conversion.ledger.fates()), origins)


def hold_against(conversion: Conversion, path: Location) -> ShapeCheck:
    """Compare the output's names and shapes with those of --like.

    In a tree, the wrapper belongs to each name. Loaders of torch files often take any.
    """
    pattern, ours = open_source(path, None, Ledger()), conversion.files.wrapper
    expected, theirs = pattern.tensors, pattern.wrapper
    if pattern.is_tree and theirs:
        expected, theirs = [replace(each, name=f"{theirs}/{each.name}") for each in expected], ""
    if ours != theirs:
        there, here = (f"under {key!r}" if key else "at the top" for key in (theirs, ours))
        conversion.ledger.note(f"The weights are {there} in {path}, and {here} in the output.")
    check = ShapeCheck.of(conversion.ledger.written, expected)
    if len(check.missing) == 1 and not pattern.is_tree:  # It may repeat a head that is tied.
        tables = tables_of(conversion.options.catalogue, expected)
        once = ties.settle(pattern, tables, Ledger(), drop=True)
        return ShapeCheck.of(conversion.ledger.written, once.tensors)
    return check

"""The report of a conversion, as far as its plan can tell."""

from dataclasses import replace

from streamvit import likeness
from streamvit.formats.sources import open_source
from streamvit.planning import Conversion
from streamvit.remote.paths import Location
from streamvit.report import Report, Trace, account, trace


def report_of(conversion: Conversion) -> Report:
    job, source, pipeline = conversion.job, conversion.source, conversion.pipeline
    counts = account(source.tensors, pipeline.tensors, pipeline.ledger)
    read_as = pipeline.translation.reading.table if pipeline.translation else None
    like, remarks = _likeness(conversion, job.like) if job.like else (None, [])
    return Report(
        source=str(source.path),
        source_format=source.format.name,
        source_dialect=read_as.dialect if read_as else None,
        model=read_as.kind.name if read_as else None,
        output=str(job.output.path),
        format=job.output.format.name,
        target=job.tensors.target.name if job.tensors.target else None,
        files=[conversion.path_of(file.name) for file in conversion.plan],
        tensors_read=len(source.tensors) + len(source.left_out),
        tensors_written=len(pipeline.tensors),
        unchanged=counts["unchanged"],
        renamed=counts["renamed"],
        fused=counts["fused"],
        split=counts["split"],
        cast=counts["cast"],
        generated=pipeline.generated,
        changed=pipeline.changed,
        dropped={**source.left_out, **pipeline.ledger.dropped},
        kept_unmapped=pipeline.ledger.kept,
        bytes_written=sum(file.size for file in conversion.plan),
        seconds=0,
        peak_memory=0,
        notes=[*conversion.notes, *remarks],
        like=like,
    )


def _likeness(conversion: Conversion, path: Location) -> tuple[likeness.Likeness, list[str]]:
    """In a tree, the wrapper is a part of each name. Loaders of torch files often take any."""
    pattern, ours = open_source(path, None), conversion.output.wrapper
    expected, theirs = pattern.tensors, pattern.wrapper
    if pattern.format.is_tree and theirs:
        expected, theirs = [replace(each, name=f"{theirs}/{each.name}") for each in expected], ""
    places = [f"under {key!r}" if key else "at the top" for key in (theirs, ours)]
    remark = f"The weights are {places[0]} in {path}, and {places[1]} in the output."
    return likeness.hold_against(conversion.pipeline.tensors, expected), [remark] * (ours != theirs)


def trace_of(conversion: Conversion, report: Report) -> Trace:
    files = {
        placement.tensor.name: conversion.path_of(file.name)
        for file in conversion.plan
        if file.name in conversion.output.weights
        for placement in file.placements
    }
    return trace(conversion.source.tensors, conversion.pipeline.tensors, report.dropped, files)

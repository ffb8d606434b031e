"""One conversion from end to end: handles first, bytes last."""

import time
from dataclasses import dataclass, replace
from functools import cache

from streamvit import likeness, outputs
from streamvit.describing import describe
from streamvit.engine import progress, system
from streamvit.engine.budget import Budget, MemoryUse, choose_budget
from streamvit.engine.filling import fill_files
from streamvit.engine.output import Destination, check_destination, staging
from streamvit.engine.plan import Plan, plan_file, tensors_of
from streamvit.engine.progress import OnProgress
from streamvit.formats.base import FileFormat
from streamvit.formats.sources import Source, open_source
from streamvit.lazy.device import Device
from streamvit.options import Job
from streamvit.pipeline import Pipeline, build_pipeline
from streamvit.remote.paths import Location
from streamvit.report import Report, account, trace


@dataclass(frozen=True)
class Conversion:
    """All that the headers decide."""

    job: Job
    source: Source
    pipeline: Pipeline
    output: outputs.Output
    plan: Plan
    notes: list[str]
    device: Device | None
    started: float
    earlier: MemoryUse  # From before the source was opened.

    @property
    def destination(self) -> Destination:
        options = self.job.output
        return Destination(options.path, self.output.older, options.overwrite, self.source.parts)

    def path_of(self, name: str) -> str:
        options = self.job.output
        return str(options.path / name if options.is_folder else options.path)


def prepare(job: Job) -> Conversion:
    started, options, output = time.monotonic(), job.tensors, job.output
    device = Device(job.resources.device) if job.resources.device else None
    earlier = MemoryUse.now()
    source = open_source(job.source, options.key)
    read_config = cache(source.read_config)
    pipeline = build_pipeline(
        source.tensors, read_config, options, needs_model=bool(output.pipeline)
    )
    is_sharded = output.max_shard_size is not None
    description = describe(pipeline.translation, read_config() if is_sharded else None, options)
    laid_out = outputs.lay_out(pipeline, options, output, description.config, source.folder)
    # The index is published last.
    plan = [plan_file(*file) for file in {**laid_out.beside, **laid_out.weights}.items()]
    notes = [*source.notes, *pipeline.ledger.notes, *description.notes, *laid_out.notes]
    return Conversion(job, source, pipeline, laid_out, plan, notes, device, started, earlier)


def run(job: Job, on_progress: OnProgress = progress.ignore) -> Report:
    return carry_out(prepare(job), on_progress)


def carry_out(conversion: Conversion, on_progress: OnProgress = progress.ignore) -> Report:
    job, report = conversion.job, _report(conversion)
    resources, tensors = job.resources, list(tensors_of(conversion.plan))
    budget = choose_budget(resources.max_memory, resources.threads, conversion.earlier, tensors)
    if job.dry_run:
        report = _rehearse(conversion, budget, report)
    else:
        if report.like:
            likeness.insist(report.like, job.like)
        resumed = _write(conversion, budget, on_progress)
        report = replace(report, bytes_resumed=resumed, peak_memory=system.peak_memory())
    sizes = {file.name: file.size for file in conversion.plan}
    advice = outputs.advise(job.output, conversion.output.older, sizes)
    seconds = round(time.monotonic() - conversion.started, 3)
    return replace(report, seconds=seconds, notes=[*report.notes, *advice])


def _write(conversion: Conversion, budget: Budget, on_progress: OnProgress) -> int:
    format = conversion.job.output.format
    with staging(conversion.destination, conversion.plan) as journal:
        resumed = fill_files(journal, budget, conversion.device, on_progress)
        for file in conversion.plan:
            holds_weights = file.placements and file.name in conversion.output.weights
            if holds_weights and isinstance(format, FileFormat):
                format.validate(journal.stage.new / file.name)
    return resumed


def _rehearse(conversion: Conversion, budget: Budget, report: Report) -> Report:
    check_destination(conversion.destination, conversion.plan)
    files = {
        placement.tensor.name: conversion.path_of(file.name)
        for file in conversion.plan
        if file.name in conversion.output.weights
        for placement in file.placements
    }
    traced = trace(conversion.source.tensors, conversion.pipeline.tensors, report.dropped, files)
    return replace(report, plan=traced, peak_memory=budget.peak)


def _report(conversion: Conversion) -> Report:
    """But for what only the work itself can tell."""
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

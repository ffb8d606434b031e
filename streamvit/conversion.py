"""One conversion from end to end: handles first, bytes last."""

import time
from dataclasses import replace

from streamvit import likeness, outputs
from streamvit.engine import progress, system
from streamvit.engine.budget import Budget, choose_budget
from streamvit.engine.filling import fill_files
from streamvit.engine.output import check_destination, staging
from streamvit.engine.plan import tensors_of
from streamvit.engine.progress import OnProgress
from streamvit.formats.base import FileFormat
from streamvit.options import Job
from streamvit.planning import Conversion, prepare
from streamvit.report import Report
from streamvit.reporting import report_of, trace_of


def run(job: Job, on_progress: OnProgress = progress.ignore) -> Report:
    return carry_out(prepare(job), on_progress)


def carry_out(conversion: Conversion, on_progress: OnProgress = progress.ignore) -> Report:
    job, report = conversion.job, report_of(conversion)
    resources, tensors = job.resources, list(tensors_of(conversion.plan))
    budget = choose_budget(resources.max_memory, resources.threads, conversion.earlier, tensors)
    if job.dry_run:
        check_destination(conversion.destination, conversion.plan)
        report = replace(report, plan=trace_of(conversion, report), peak_memory=budget.peak)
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

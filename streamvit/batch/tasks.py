"""The two steps of one job. They run wherever its storage is, so all is plain data."""

import gc
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from streamvit import likeness
from streamvit.batch.records import Record, Stamps
from streamvit.checking import verification
from streamvit.conversion import carry_out
from streamvit.engine import system
from streamvit.engine.fingerprint import fingerprint, stamp_sources
from streamvit.engine.output import clear_stages, present_files
from streamvit.engine.plan import tensors_of
from streamvit.engine.progress import OnProgress
from streamvit.errors import Error, explaining
from streamvit.options import Job
from streamvit.planning import Conversion, prepare
from streamvit.report import Report


# Without a repr, which Dask would log: an address may be signed.
@dataclass(frozen=True, repr=False)
class Task:
    number: int
    source: str  # This and the output are as the batch file has them, and fit to be shown.
    output: str
    keywords: Mapping[str, Any]  # For `Job.parse`, with absolute paths.
    mistake: str | None = None  # That the file itself shows.
    record: Record = field(default_factory=Record)
    reads: Set[Path] = frozenset()  # As planned.


@dataclass(frozen=True)
class Planned:
    size: int
    reads: Set[Path]
    replaces: Set[Path] = frozenset()
    is_finished: bool = False
    report: Report | None = None  # Of a job that is a dry run.


@dataclass(frozen=True)
class Performed:
    report: Report
    record: Record


def plan(task: Task, on_progress: OnProgress) -> Planned:
    """Refuses all that headers can reveal."""
    conversion = _prepare(task)
    size = sum(tensor.nbytes for tensor in tensors_of(conversion.plan))
    stamps, record, is_dry = _stamps(conversion), task.record, conversion.job.dry_run
    if not is_dry and stamps and stamps == record.files and _digest(conversion) == record.plan:
        return Planned(size, _reads(conversion), is_finished=True)
    may_replace = record.is_started or _is_ours(stamps, record)
    report = carry_out(_with(conversion, dry_run=True, overwrite=may_replace))
    if report.like and not is_dry:
        likeness.insist(report.like, conversion.job.like)
    replaces = {path.resolve() for path in present_files(conversion.destination)}
    return Planned(size, _reads(conversion), replaces, report=report if is_dry else None)


def perform(task: Task, on_progress: OnProgress) -> Performed:
    """It may run twice, if it was killed between publishing and being recorded."""
    conversion = _prepare(task)
    if _reads(conversion) != task.reads:
        raise Error("Its source is made of other files than when it was planned. Run it again.")
    digest = _digest(conversion)
    if is_in_the_way := _is_in_the_way(conversion, task.record):
        clear_stages(conversion.destination)  # It may put a half-replaced folder right.
        is_in_the_way = _is_in_the_way(conversion, task.record)
    if is_in_the_way and verification.verify(conversion, on_progress).same:
        report = carry_out(_with(conversion, dry_run=True, overwrite=True))
        peak = system.peak_memory()
        report = replace(report, plan=None, bytes_resumed=report.bytes_written, peak_memory=peak)
    else:
        report = carry_out(
            _with(conversion, dry_run=False, overwrite=not is_in_the_way), on_progress
        )
    return Performed(report, Record(digest, _stamps(conversion)))


def _prepare(task: Task) -> Conversion:
    # What the last job has left would count against this one's ceiling.
    if task.keywords["max_memory"]:
        gc.collect()
    system.return_free_memory()
    return prepare(Job.parse(**task.keywords))


def _with(conversion: Conversion, *, dry_run: bool, overwrite: bool) -> Conversion:
    job = conversion.job
    output = replace(job.output, overwrite=overwrite or job.output.overwrite)
    return replace(conversion, job=replace(job, dry_run=dry_run, output=output))


def _reads(conversion: Conversion) -> set[Path]:
    return {path.resolve() for path in conversion.source.parts}


def _digest(conversion: Conversion) -> str:
    return fingerprint(conversion.plan, stamp_sources(conversion.plan))


def _stamps(conversion: Conversion) -> Stamps:
    output: Path = conversion.job.output.path
    with explaining(f"read {output}"):
        found = {path: path.stat() for path in present_files(conversion.destination)}
    return {
        str(path.relative_to(output.parent)): f"{status.st_size} {status.st_mtime_ns}"
        for path, status in found.items()
    }


def _is_in_the_way(conversion: Conversion, record: Record) -> bool:
    return not (conversion.job.output.overwrite or _is_ours(_stamps(conversion), record))


def _is_ours(stamps: Stamps, record: Record) -> bool:
    """Did this batch write all that the output would replace, and has nobody touched it since?"""
    return stamps.items() <= record.files.items()

"""The two steps of one job. They run wherever its storage is, so all is plain data."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from streamvit import __version__
from streamvit.batch.ledger import FileStamps, Record
from streamvit.batch.other_release import is_still_right
from streamvit.engine.loop import OnProgress, Progress
from streamvit.engine.plan import Plan, digest_of, stamp_sources, tensors_of
from streamvit.errors import DamagedError, ExistsError, Kind, explaining, kind_of, message_of
from streamvit.io import system
from streamvit.io.files import File
from streamvit.io.remote.paths import Location, RemotePath
from streamvit.jobs.convert import carry_out, prepare
from streamvit.jobs.report import Report
from streamvit.jobs.verify import verify
from streamvit.options import parse_options
from streamvit.output.conversion import Conversion

Result = TypeVar("Result")


# Without a repr, which Dask would log: an address may be signed.
@dataclass(frozen=True, repr=False)
class Task:
    number: int
    source: str  # This and the output are as the batch file has them, and fit to be shown.
    output: str
    keywords: Mapping[str, Any]  # The source, the output and the options, with absolute paths.
    mistake: str | None = None  # That the file itself shows.
    record: Record = field(default_factory=Record)
    reads: Set[str] = frozenset()  # As planned.


@dataclass(frozen=True)
class Planned:
    size: int
    reads: Set[str]
    replaces: Set[str] = frozenset()
    warnings: Sequence[str] = ()
    is_finished: bool = False
    renewed: Record | None = None  # For another release's output that proved to be right.
    report: Report | None = None  # Of a job that is a dry run.


@dataclass(frozen=True)
class Performed:
    report: Report
    record: Record


@dataclass(frozen=True)
class Failure:
    message: str
    kind: Kind = "usage"

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, ExistsError):
            error = ExistsError(error.path, remedy="Set overwrite = true")
        return cls(message_of(error), kind_of(error))


Step = Callable[[Task, OnProgress], Result]
OnTaskProgress = Callable[[Task, Progress], None]


class Runner(Protocol):
    def __call__(
        self, step: Step[Result], tasks: Sequence[Task], on_progress: OnTaskProgress
    ) -> Iterator[tuple[Task, Result | Failure]]:
        """Run a step of every task, and yield each with its result as it ends."""


def plan(task: Task, on_progress: OnProgress) -> Planned:
    """Find whether a job is finished, and refuse all that its headers can reveal."""
    conversion = _prepare(task)
    size = sum(tensor.nbytes for tensor in tensors_of(conversion.plan))
    stamps, record, is_dry = _stamps(conversion), task.record, conversion.options.dry_run
    is_untouched = not is_dry and record.files and record.files.items() <= stamps.items()
    if is_untouched and _digest(conversion.plan) == record.plan:
        return Planned(size, _reads(conversion), is_finished=True)
    is_of_another_release = is_untouched and record.release != __version__
    if is_of_another_release and is_still_right(conversion, record, on_progress):
        renewed = Record(_digest(conversion.plan), stamps)
        return Planned(size, _reads(conversion), is_finished=True, renewed=renewed)
    may_replace = record.is_started or _is_ours(stamps, record)
    report = carry_out(_with(conversion, dry_run=True, overwrite=may_replace))
    if report.like and not is_dry:
        report.like.insist(conversion.options.like)
    replaces = set(map(_name_of, conversion.destination.present_files()))
    return Planned(
        size, _reads(conversion), replaces, report.warnings, report=report if is_dry else None
    )


def perform(task: Task, on_progress: OnProgress) -> Performed:
    """Carry out a job. It may run twice, if it was killed between publishing and being recorded."""
    conversion = _prepare(task)
    if _reads(conversion) != task.reads:
        raise DamagedError(
            "Its source is made of other files than when it was planned. Run it again."
        )
    made_from = _digest(conversion.plan)
    if is_in_the_way := _is_in_the_way(conversion, task.record):
        conversion.destination.clear_work()  # It may put a half-replaced folder right.
        is_in_the_way = _is_in_the_way(conversion, task.record)
    if is_in_the_way and verify(conversion, on_progress).same:
        report = carry_out(_with(conversion, dry_run=True, overwrite=True))
        peak = system.peak_memory()
        report = replace(report, plan=None, bytes_resumed=report.bytes_written, peak_memory=peak)
    else:
        report = carry_out(
            _with(conversion, dry_run=False, overwrite=not is_in_the_way), on_progress
        )
    return Performed(report, Record(made_from, _stamps(conversion)))


def _prepare(task: Task) -> Conversion:
    # What the last job has left would count against this one's ceiling.
    if task.keywords["max_memory"]:
        gc.collect()
    system.return_free_memory()
    keywords = dict(task.keywords)
    return prepare(keywords.pop("source"), keywords.pop("output"), parse_options(keywords))


def _with(conversion: Conversion, *, dry_run: bool, overwrite: bool) -> Conversion:
    overwrite = overwrite or conversion.options.overwrite
    options = replace(conversion.options, dry_run=dry_run, overwrite=overwrite)
    return replace(conversion, options=options)


def _reads(conversion: Conversion) -> set[str]:
    return set(map(_name_of, conversion.output.inputs.paths))


def _name_of(path: Location) -> str:
    return str(path.resolve() if isinstance(path, Path) else path)


def _digest(files: Plan) -> str:
    return digest_of(files, stamp_sources(files))


def _stamps(conversion: Conversion) -> FileStamps:
    output = conversion.output.path
    with explaining(f"read {output}"):
        return {
            os.path.relpath(str(path), str(output.parent)): _stamp(path)
            for path in conversion.destination.present_files()
        }


def _stamp(path: Location) -> str:
    if isinstance(path, RemotePath):
        return File.at(path).stamp()
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _is_in_the_way(conversion: Conversion, record: Record) -> bool:
    return not (conversion.options.overwrite or _is_ours(_stamps(conversion), record))


def _is_ours(stamps: FileStamps, record: Record) -> bool:
    """Did this batch write all that the output would replace, and has nobody touched it since?"""
    return stamps.items() <= record.files.items()

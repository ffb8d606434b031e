"""A batch from end to end: plan every job, then run those that are sound and not finished."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

from streamvit.batch import cluster, records
from streamvit.batch.jobs import read_tasks
from streamvit.batch.records import Record, Recorder
from streamvit.batch.runners import Failure, Runner, run_here
from streamvit.batch.tasks import Planned, Task, perform, plan
from streamvit.engine.progress import Progress
from streamvit.report import Report

Status = Literal["converted", "skipped", "planned", "failed"]


@dataclass(frozen=True)
class Outcome:
    source: str
    output: str
    status: Status
    error: str | None = None
    report: Report | None = None


@dataclass(frozen=True)
class BatchReport:
    """`--json` prints these fields, and docs/batch.md explains them."""

    jobs: Sequence[Outcome]
    converted: int
    skipped: int
    planned: int
    failed: int
    seconds: float


class Watcher(Protocol):
    def begin(self, stage: str, sizes: Mapping[int, int]) -> None:
        """`sizes` are the bytes of the tasks of this stage, by their numbers."""

    def advance(self, task: Task, progress: Progress) -> None: ...

    def end(self, task: Task, outcome: Outcome | None) -> None:
        """Without an outcome, the task goes on to the next stage."""


def run_batch(
    path: Path, watcher: Watcher, *, address: str | None, max_memory: str | None, dry_run: bool
) -> BatchReport:
    started = time.monotonic()
    tasks = read_tasks(path, max_memory=max_memory, dry_run=dry_run)
    outcomes: dict[int, Outcome] = {}
    with ExitStack() as stack:
        ledger = records.path_beside(path)
        recorder = None if dry_run else stack.enter_context(records.recording(ledger))
        known = records.read_records(ledger)
        tasks = [replace(task, record=known.get(task.output, Record())) for task in tasks]
        runner = run_here if address is None else stack.enter_context(cluster.connected(address))

        sizes = {}
        watcher.begin("Planning", {task.number: 0 for task in tasks})
        for task, result in _plan(tasks, runner, watcher):
            if outcome := _verdict(task, result):
                outcomes[task.number] = outcome
            elif isinstance(result, Planned):
                sizes[task.number] = result.size
            watcher.end(task, outcome)

        if recorder and sizes:
            watcher.begin("Converting", sizes)
            waiting = [task for task in tasks if task.number in sizes]
            for task, outcome in _perform(waiting, runner, recorder, watcher):
                outcomes[task.number] = outcome
                watcher.end(task, outcome)

    counts = Counter(outcome.status for outcome in outcomes.values())
    return BatchReport(
        jobs=[outcomes[task.number] for task in tasks],
        converted=counts["converted"],
        skipped=counts["skipped"],
        planned=counts["planned"],
        failed=counts["failed"],
        seconds=round(time.monotonic() - started, 3),
    )


def _plan(
    tasks: Sequence[Task], runner: Runner, watcher: Watcher
) -> Iterator[tuple[Task, Planned | Failure]]:
    yield from ((task, Failure(task.mistake)) for task in tasks if task.mistake)
    yield from runner(plan, [task for task in tasks if not task.mistake], watcher.advance)


def _verdict(task: Task, result: Planned | Failure) -> Outcome | None:
    """None for a task that is to run."""
    if isinstance(result, Failure):
        return Outcome(task.source, task.output, "failed", result.message)
    if result.is_finished:
        return Outcome(task.source, task.output, "skipped")
    if result.report and result.report.like and not result.report.like.holds:
        fault = "The output would not have the names and shapes that `like` asks for."
        return Outcome(task.source, task.output, "failed", fault, result.report)
    return (
        Outcome(task.source, task.output, "planned", None, result.report) if result.report else None
    )


def _perform(
    tasks: Sequence[Task], runner: Runner, recorder: Recorder, watcher: Watcher
) -> Iterator[tuple[Task, Outcome]]:
    recorder.start([task.output for task in tasks if not task.record.is_started])
    for task, result in runner(perform, tasks, watcher.advance):
        if isinstance(result, Failure):
            yield task, Outcome(task.source, task.output, "failed", result.message)
        else:
            recorder.finish(task.output, result.record)
            yield task, Outcome(task.source, task.output, "converted", None, result.report)

"""A batch from end to end: plan every job, then run those that are sound and not finished."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from streamvit.batch import ledger
from streamvit.batch.file import read_tasks
from streamvit.batch.ledger import Record, Recorder, key_of
from streamvit.batch.tasks import (
    Failure,
    OnTaskProgress,
    Planned,
    Result,
    Runner,
    Step,
    Task,
    perform,
    plan,
)
from streamvit.engine import cluster
from streamvit.engine.loop import OnProgress, Progress
from streamvit.errors import Error, ExistsError, Kind
from streamvit.jobs.report import Report

Status = Literal["converted", "skipped", "planned", "failed"]


@dataclass(frozen=True)
class Outcome:
    source: str
    output: str
    status: Status
    error: str | None = None
    report: Report | None = None
    kind: Kind | None = None  # Of the error.


@dataclass(frozen=True)
class BatchReport:
    """The result of `batch`. `--json` prints these fields, and docs/batch.md explains them."""

    jobs: Sequence[Outcome]
    converted: int
    skipped: int
    planned: int
    failed: int
    seconds: float


class Watcher(Protocol):
    def begin(self, phase: str, sizes: Mapping[int, int]) -> None:
        """Start a phase. `sizes` are the bytes of its tasks, by their numbers."""

    def warn(self, task: Task, warnings: Sequence[str]) -> None: ...

    def advance(self, task: Task, progress: Progress) -> None: ...

    def end(self, task: Task, outcome: Outcome | None) -> None:
        """End a task's phase. Without an outcome, it goes on to the next."""


def run_batch(
    path: Path, watcher: Watcher, *, address: str | None, max_memory: int | None, dry_run: bool
) -> BatchReport:
    started = time.monotonic()
    ledger_path = ledger.path_beside(path)
    written = [
        key
        for key, each in ledger.read_records(ledger_path).items()
        if each.plan or each.is_started
    ]
    tasks = read_tasks(path, written, max_memory=max_memory, dry_run=dry_run)
    outcomes: dict[int, Outcome] = {}
    with ExitStack() as stack:
        recorder = None if dry_run else stack.enter_context(ledger.recording(ledger_path))
        known = ledger.read_records(ledger_path)  # Again, now that it is locked.
        tasks = [replace(each, record=known.get(key_of(each.output), Record())) for each in tasks]
        runner: Runner = _run_here
        if address is not None:
            runner = partial(_run_on, stack.enter_context(cluster.connected(address)))

        plans: dict[int, Planned] = {}
        watcher.begin("Planning", {task.number: 0 for task in tasks})
        for task, result in _plan(tasks, runner, watcher):
            if outcome := _verdict(task, result):
                outcomes[task.number] = outcome
            if isinstance(result, Planned):
                plans[task.number] = result
                if recorder and result.renewed:
                    recorder.finish(task.output, result.renewed)
                watcher.warn(task, result.warnings)
            watcher.end(task, outcome)

        waiting = [
            replace(each, reads=plans[each.number].reads)
            for each in tasks
            if each.number not in outcomes
        ]
        if recorder and waiting:
            watcher.begin("Converting", {task.number: plans[task.number].size for task in waiting})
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
    # One that would replace files waits until all sources are known.
    readers: dict[str, Task] = {}
    replacing = []
    for task, result in runner(plan, [task for task in tasks if not task.mistake], watcher.advance):
        if isinstance(result, Planned):
            readers |= dict.fromkeys(result.reads, task)
        if isinstance(result, Planned) and result.replaces:
            replacing.append((task, result))
        else:
            yield task, result
    for task, result in replacing:
        if shared := sorted(readers.keys() & result.replaces):
            reader = readers[shared[0]].output
            yield task, Failure(f"It would replace {shared[0]}, which the job for {reader} reads.")
        else:
            yield task, result


def _verdict(task: Task, result: Planned | Failure) -> Outcome | None:
    """Return the outcome that planning has settled, or None for a task that is to run."""
    if isinstance(result, Failure):
        return _failed(task, result)
    if result.is_finished:
        return Outcome(task.source, task.output, "skipped")
    if result.report and result.report.like and not result.report.like.holds:
        fault = "The output would not have the names and shapes that `like` asks for."
        return Outcome(task.source, task.output, "failed", fault, result.report, "usage")
    return (
        Outcome(task.source, task.output, "planned", None, result.report) if result.report else None
    )


def _failed(task: Task, failure: Failure) -> Outcome:
    return Outcome(task.source, task.output, "failed", failure.message, kind=failure.kind)


def _perform(
    tasks: Sequence[Task], runner: Runner, recorder: Recorder, watcher: Watcher
) -> Iterator[tuple[Task, Outcome]]:
    recorder.start([task.output for task in tasks if not task.record.is_started])
    for task, result in runner(perform, tasks, watcher.advance):
        if isinstance(result, Failure):
            recorder.give_up(task.output)
            yield task, _failed(task, result)
        else:
            recorder.finish(task.output, result.record)
            yield task, Outcome(task.source, task.output, "converted", None, result.report)


def _run_here(
    step: Step[Result], tasks: Sequence[Task], on_progress: OnTaskProgress
) -> Iterator[tuple[Task, Result | Failure]]:
    """Run the tasks in this process, one after another and each on several threads."""
    for task in tasks:
        try:
            result: Result | Failure = step(task, partial(on_progress, task))
        except Exception as error:  # Even a bug must not cost the other jobs.
            result = Failure.of(error)
        yield task, result


def _run_on(
    run: cluster.Run, step: Step[Result], tasks: Sequence[Task], on_progress: OnTaskProgress
) -> Iterator[tuple[Task, Result | Failure]]:
    by_number = {task.number: task for task in tasks}
    works = {number: partial(_in_a_batchs_words, step, task) for number, task in by_number.items()}
    for number, result in run(works, lambda number, news: on_progress(by_number[number], news)):
        yield by_number[number], Failure.of(result) if isinstance(result, Error) else result


def _in_a_batchs_words(step: Step[Result], task: Task, on_progress: OnProgress) -> Result | Failure:
    try:
        return step(task, on_progress)
    except ExistsError as error:
        return Failure.of(error)

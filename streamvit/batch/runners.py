"""Where the steps of a batch run. Here, they run one after another, each on several threads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from streamvit.batch.tasks import Task
from streamvit.engine.progress import OnProgress, Progress
from streamvit.errors import message_of

Result = TypeVar("Result")
Step = Callable[[Task, OnProgress], Result]
OnTaskProgress = Callable[[Task, Progress], None]


@dataclass(frozen=True)
class Failure:
    message: str


class Runner(Protocol):
    def __call__(
        self, step: Step[Result], tasks: Sequence[Task], on_progress: OnTaskProgress
    ) -> Iterator[tuple[Task, Result | Failure]]:
        """Each task as it ends."""


def run_here(
    step: Step[Result], tasks: Sequence[Task], on_progress: OnTaskProgress
) -> Iterator[tuple[Task, Result | Failure]]:
    for task in tasks:
        try:
            result: Result | Failure = step(task, partial(on_progress, task))
        except Exception as error:  # Even a bug must not cost the other jobs.
            result = Failure(message_of(error))
        yield task, result

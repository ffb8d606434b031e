"""A pool of threads, and a fixed buffer for each, to lend to the jobs that need one."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from streamvit.engine.budget import Budget
from streamvit.errors import Error
from streamvit.io.workspace import Buffer

Job = TypeVar("Job")
Result = TypeVar("Result")

_JOBS_AHEAD_PER_THREAD = 4


@dataclass(frozen=True, slots=True)
class Turn:
    """A `with` block that starts once the turn before it has ended."""

    earlier_ended: threading.Event
    ended: threading.Event
    stopping: threading.Event

    def __enter__(self) -> None:
        # Jobs start in order, so the earlier one is running, unless it has been cancelled.
        while not self.earlier_ended.wait(timeout=0.05):
            if self.stopping.is_set():
                raise CancelledError

    def __exit__(self, *exception: object) -> None:
        self.end()

    def end(self) -> None:
        self.ended.set()


class Workers(AbstractContextManager["Workers"]):
    def __init__(
        self, budget: Budget, allocate: Callable[[int], Buffer], stopping: threading.Event
    ) -> None:
        self.stopping = stopping
        self._last_turn_ended = threading.Event()
        self._last_turn_ended.set()
        self._ahead = budget.threads * _JOBS_AHEAD_PER_THREAD
        self._pool = ThreadPoolExecutor(budget.threads, thread_name_prefix="streamvit")
        self._buffers: SimpleQueue[Buffer] = SimpleQueue()
        for _ in range(budget.threads):
            self._buffers.put(allocate(2 * budget.slab))

    def __exit__(self, *exception: object) -> None:
        """Cancel the jobs that wait, and wait for those that run."""
        self.stopping.set()
        self._pool.shutdown(cancel_futures=True)

    def next_turn(self) -> Turn:
        """Make the turn of the next job to be submitted."""
        earlier_ended, self._last_turn_ended = self._last_turn_ended, threading.Event()
        return Turn(earlier_ended, self._last_turn_ended, self.stopping)

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        try:
            return self._pool.submit(job)
        except RuntimeError as error:
            raise Error(
                f"The system refuses a thread ({error}). Use fewer --threads.", kind="memory"
            ) from error

    def in_order(
        self, work: Callable[[Job, Buffer], Result], jobs: Iterable[Job]
    ) -> Iterator[tuple[Job, Future[Result]]]:
        """Yield each job with its future, while the threads work a few jobs ahead."""

        def with_buffer(job: Job) -> Result:
            buffer = self._buffers.get()
            try:
                return work(job, buffer)
            finally:
                self._buffers.put(buffer)

        started: deque[tuple[Job, Future[Result]]] = deque()
        for job in jobs:
            started.append((job, self.submit(partial(with_buffer, job))))
            if len(started) > self._ahead:
                yield started.popleft()
        yield from started

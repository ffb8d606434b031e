"""Run pieces of work on Dask, which schedules them and tries them again."""

import logging
import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from streamvit.engine.destination import spoils_work
from streamvit.engine.loop import OnProgress, Progress
from streamvit.errors import (
    Error,
    ExternalError,
    LockedError,
    TransientError,
    kind_of,
    message_of,
    require,
)
from streamvit.io import system
from streamvit.io.remote.secrets import without_secrets

Result = TypeVar("Result")
Work = Callable[[OnProgress], Result]

_RETRIES = 2  # After a fault that may pass. A lost worker has Dask's own count.
_DASK_LOGGERS = ("distributed", "distributed.client", "tornado.application")  # Each has a level.
_MOST_LOCAL_WORKERS = 4
_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_WORKER = 600
_SECONDS_FOR_A_LOCK = 600  # Dask may give a worker up long before its process ends.
_SECONDS_BEFORE_A_RETRY = 1
_SECONDS_BETWEEN_EVENTS = 0.2
_SECONDS_BETWEEN_LOOKS = 2


@contextmanager
def connected(address: str) -> Iterator["Run"]:
    try:
        distributed = require("distributed", "cluster", "--cluster")
    except Error as error:  # An earlier run's work is none the worse for it.
        raise ExternalError(str(error), kind=error.kind) from None
    for name in _DASK_LOGGERS:  # Each failure is reported once, and with no traceback.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        try:
            if address != "local" and not re.fullmatch(r"(\w+://)?[^/]+:\d+/?", address):
                raise ValueError("it is not a host and a port")
            cluster = _local(distributed, stack) if address == "local" else address
            client = distributed.Client(cluster, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
            stack.enter_context(client)
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise ExternalError(
                f"Cannot use the cluster at {without_secrets(address)}: {error}. Name a running "
                "scheduler, as tcp://host:8786, or use --cluster local.",
                kind="network",
            ) from None
        yield Run(client)


def _local(distributed: Any, stack: ExitStack) -> Any:
    from multiprocessing import resource_tracker  # Other jobs are spared its memory.

    # Ctrl-C reaches the whole process group, and is this process's alone to act on. The workers
    # inherit the mask, which the tracker's start would lift.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        cluster = distributed.LocalCluster(
            n_workers=max(2, min(system.processors(), _MOST_LOCAL_WORKERS)),
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
        return stack.enter_context(cluster)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@dataclass(frozen=True)
class Run:
    client: Any

    def __call__(
        self, works: Mapping[int, Work[Result]], on_progress: Callable[[int, Progress], None]
    ) -> Iterator[tuple[int, Result | Error]]:
        """Run the works, lower numbers first, and yield each result by its number as it ends."""
        # Dask calls back on threads of its own, so all news passes through a queue.
        news: SimpleQueue[tuple[int, Progress | None]] = SimpleQueue()
        topic, running = f"streamvit-{os.urandom(8).hex()}", {}
        try:
            with self._explaining():
                self.client.subscribe_topic(
                    topic, lambda event: news.put((event[1][0], Progress(*event[1][1:])))
                )
                # No worker is waited for, as an adaptive cluster starts one only once it has work.
                for number, work in works.items():
                    options = {"key": f"{topic}-{number}", "retries": _RETRIES, "priority": -number}
                    running[number] = self.client.submit(_Attempt(work, number, topic), **options)
                    running[number].add_done_callback(lambda _, n=number: news.put((n, None)))
            while running:
                number, progress = self._next_of(news)
                if progress is None:
                    yield number, self._result_of(running.pop(number))
                elif number in running:
                    on_progress(number, progress)
        finally:
            for future in running.values():
                future.release()

    def _next_of(self, news: SimpleQueue[Result]) -> Result:
        had_a_worker = time.monotonic()
        while time.monotonic() - had_a_worker < _SECONDS_FOR_A_WORKER:
            with suppress(Empty):
                return news.get(timeout=_SECONDS_BETWEEN_LOOKS)
            if self._count_workers():
                had_a_worker = time.monotonic()
        raise ExternalError(
            f"The cluster has had no worker for {_SECONDS_FOR_A_WORKER} seconds. Start one, and "
            "run the same command again.",
            kind="network",
        )

    def _count_workers(self) -> int:
        with self._explaining():
            return len(self.client.nthreads())

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise ExternalError(
                "The cluster's scheduler has died, or cannot be reached. Start it again, and run "
                "the same command.",
                kind="network",
            ) from None

    def _result_of(self, future: Any) -> Any:
        try:
            return future.result()
        except Error as error:
            return error
        except Exception as error:
            self._count_workers()  # The scheduler may be what has failed.
            return ExternalError(
                f"The cluster failed to run it ({type(error).__name__}). Check the workers' logs "
                "and memory, and that they have this version of streamvit. Then run it again.",
                kind="network",
            )
        finally:
            future.release()  # Or Dask would run it again, once the worker that holds it is lost.


# Without a repr, which Dask would log: an address may be signed.
@dataclass(frozen=True, repr=False)
class _Attempt:
    work: Work[Any]
    number: int
    topic: str

    def __call__(self) -> Any:
        """Do the work on a worker, and raise only what Dask should try again."""
        try:
            return self._once_unlocked()
        except TransientError as error:
            time.sleep(_SECONDS_BEFORE_A_RETRY)
            raise TransientError(message_of(error), kind=error.kind) from None
        except Exception as error:
            failure = Error if spoils_work(error) else ExternalError
            return failure(message_of(error), kind=kind_of(error))

    def _once_unlocked(self) -> Any:
        worker = require("distributed", "cluster", "--cluster").get_worker()
        started, told = time.monotonic(), 0.0

        def tell(progress: Progress) -> None:
            nonlocal told
            if time.monotonic() - told >= _SECONDS_BETWEEN_EVENTS:
                told = time.monotonic()
                worker.log_event(self.topic, (self.number, *astuple(progress)))

        while True:
            try:
                return self.work(tell)
            except LockedError as error:
                if (waited := time.monotonic() - started) > _SECONDS_FOR_A_LOCK:
                    raise ExternalError(str(error), kind=error.kind) from None
                time.sleep(max(waited / 4, _SECONDS_BEFORE_A_RETRY))

"""Run the steps of a batch on Dask, which schedules them and tries them again."""

import logging
import os
import re
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from functools import partial
from multiprocessing import resource_tracker
from queue import SimpleQueue
from typing import Any

from streamvit.batch.tasks import Failure, OnTaskProgress, Result, Runner, Step, Task
from streamvit.engine.loop import Progress
from streamvit.errors import Error, TransientError, message_of, require
from streamvit.io import system
from streamvit.io.remote.addresses import without_secrets

_RETRIES = 2  # After a fault that may pass. A lost worker has Dask's own count.
_MOST_LOCAL_WORKERS = 4
_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_WORKER = 600
_SECONDS_BETWEEN_EVENTS = 0.2


@contextmanager
def connected(address: str) -> Iterator[Runner]:
    distributed = require("distributed", "cluster", "--cluster")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # Each failure is reported once.
    with ExitStack() as stack:
        try:
            if address != "local" and not re.fullmatch(r"(\w+://)?[^/]+:\d+/?", address):
                raise ValueError("it is not a host and a port")
            cluster = _local(distributed, stack) if address == "local" else address
            client = distributed.Client(cluster, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
            stack.enter_context(client)
            client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise Error(
                f"Cannot use the cluster at {without_secrets(address)}: {error}. Name a running "
                "scheduler with a worker, as tcp://host:8786, or use --cluster local.",
                kind="network",
            ) from None
        yield partial(_run, client)


def _local(distributed: Any, stack: ExitStack) -> Any:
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


def _run(
    client: Any, step: Step[Result], tasks: Sequence[Task], on_progress: OnTaskProgress
) -> Iterator[tuple[Task, Result | Failure]]:
    # Dask calls back on threads of its own, so all news passes through a queue.
    news: SimpleQueue[tuple[int, Progress | None]] = SimpleQueue()
    topic = f"streamvit-{os.urandom(8).hex()}"
    client.subscribe_topic(topic, lambda event: news.put((event[1][0], Progress(*event[1][1:]))))
    running = {}
    for task in tasks:
        options = {"key": f"{topic}-{task.number}", "retries": _RETRIES, "priority": -task.number}
        future = client.submit(partial(_attempt, step, task, topic), **options)
        future.add_done_callback(lambda _, number=task.number: news.put((number, None)))
        running[task.number] = task, future
    while running:
        number, progress = news.get()
        if progress is None:
            task, future = running.pop(number)
            yield task, _result_of(future)
        elif number in running:
            on_progress(running[number][0], progress)


def _result_of(future: Any) -> Any:
    try:
        return future.result()
    except Error as error:
        return Failure.of(error)
    except Exception as error:
        return Failure(
            f"The cluster failed to run it ({type(error).__name__}). Check the workers' logs and "
            "memory, and that they have this version of streamvit. Then run the batch again.",
            "network",
        )
    finally:
        future.release()  # Or Dask would run it again, once the worker that holds it is lost.


def _attempt(step: Step[Result], task: Task, topic: str) -> Result | Failure:
    """On a worker."""
    worker = require("distributed", "cluster", "--cluster").get_worker()
    told = 0.0

    def tell(progress: Progress) -> None:
        nonlocal told
        if time.monotonic() - told >= _SECONDS_BETWEEN_EVENTS:
            told = time.monotonic()
            worker.log_event(topic, (task.number, *astuple(progress)))

    try:
        return step(task, tell)
    except TransientError as error:
        raise TransientError(message_of(error), kind=error.kind) from None
    except Exception as error:
        return Failure.of(error)

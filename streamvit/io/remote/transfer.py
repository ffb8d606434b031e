"""Requests that are tried again, and ranges of one version of a file, several at a time."""

import asyncio
import logging
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from streamvit.errors import TransientError, changed_error
from streamvit.io.remote import BusyError, Deliver, Pin, RefusedError, Store

Result = TypeVar("Result")

_IN_FLIGHT = 8
_ATTEMPTS = 9
_FEW_ATTEMPTS = 3  # For what will probably last, such as a host that has never answered.
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 300.0

_announced: set[str] = set()  # The labels that wait now. Many ranges of one file wait together.


def wait_for(work: Coroutine[Any, Any, Result], stopping: threading.Event | None = None) -> Result:
    """Run work on fsspec's loop. Whatever ends the wait, the work has stopped on return."""
    loop, ended = get_loop(), threading.Event()
    tasks: list[asyncio.Task[Result]] = []

    def start() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(lambda _: ended.set())

    loop.call_soon_threadsafe(start)
    try:
        while not ended.wait(timeout=0.05):
            if stopping and stopping.is_set():
                raise CancelledError
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.wait()
        raise
    return tasks[0].result()


async def retrying(
    label: str, attempt: Callable[[], Awaitable[Result]], *, has_answered: bool, verb: str = "read"
) -> Result:
    failures = 0
    while True:
        try:
            return await attempt()
        except BusyError as busy:
            failures += 1
            if busy.verdict and failures >= _FEW_ATTEMPTS:
                raise busy.verdict from None
            is_hopeless = busy.is_unreachable and not has_answered
            if failures >= (_FEW_ATTEMPTS if is_hopeless else _ATTEMPTS):
                raise TransientError(
                    f"Cannot {verb} {label}: {busy.reason}, in {failures} attempts. "
                    "Check the address and the network, and try again.",
                    kind="network",
                ) from None
            pause = _FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.75, 1.25)
            await _pause(label, busy, min(max(pause, busy.seconds), _LONGEST_PAUSE))


async def _pause(label: str, busy: BusyError, seconds: float) -> None:
    if not busy.seconds or label in _announced:
        await asyncio.sleep(seconds)
        return
    logging.getLogger("streamvit").warning(
        "Waiting %.0f s for %s: %s.", seconds, label, busy.reason
    )
    _announced.add(label)
    try:
        await asyncio.sleep(seconds)
    finally:
        _announced.remove(label)


async def download(store: Store, key: str, pin: Pin, spans: list[range], deliver: Deliver) -> None:
    """Fetch spans, and deliver each one's bytes once and in order."""
    waiting, label = iter(spans), store.label(key)

    async def take(span: range, start: int) -> int:
        """Fetch on from `start`, and return how far it came. It fails only if nothing came."""
        position = start
        try:
            async with store.get(key, range(start, span.stop)) as answer:
                # What ignores the range may be a proxy's own page, whose tags prove nothing.
                is_whole = (answer.start, answer.size) == (None, None)
                if is_whole and (start, span.stop) != (0, pin.version.size):
                    verdict = None if pin.has_answered else _ignores_ranges(label)
                    raise BusyError("the server ignores Range", verdict=verdict)
                if not pin.admits(answer):
                    raise changed_error(label)
                if (answer.start or 0) != start:
                    raise BusyError("the server sent another part than was asked for")
                async for chunk in answer.chunks:
                    deliver(span, position, chunk := chunk[: span.stop - position])
                    position += len(chunk)
                    if not chunk:
                        break
            raise BusyError("the server sent no data")
        except RefusedError as refusal:
            if not pin.has_answered:
                raise
            # A token or a signature has expired, and the next attempt may have a new one.
            raise BusyError("the server refuses", verdict=refusal) from None
        except BusyError:
            if position == start:
                raise
        return position

    async def connection() -> None:
        for span in waiting:
            position = span.start
            while position < span.stop:
                position = await retrying(label, partial(take, span, position), has_answered=True)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_IN_FLIGHT):
                group.create_task(connection())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _ignores_ranges(label: str) -> RefusedError:
    return RefusedError(
        f"The server of {label} does not send parts of a file (it ignores Range). "
        "Download the file, and convert the copy."
    )

"""Requests that are tried again, and ranges of one version of a file, several at a time."""

import asyncio
import random
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from streamvit.errors import Error, TransientError, changed_error
from streamvit.io.remote import BusyError, Store, Version

Result = TypeVar("Result")

_IN_FLIGHT = 8
_ATTEMPTS = 9
_ATTEMPTS_TO_REACH = 3  # A host that has never answered is probably misspelled.
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 300.0


def wait_for(work: Coroutine[Any, Any, Result], stopping: threading.Event | None = None) -> Result:
    """Run it on fsspec's loop. Whatever ends the wait, the work has stopped on return."""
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
            is_hopeless = busy.is_unreachable and not has_answered
            if failures >= (_ATTEMPTS_TO_REACH if is_hopeless else _ATTEMPTS):
                raise TransientError(
                    f"Cannot {verb} {label}: {busy}, in {failures} attempts. "
                    "Check the address and the network, and try again.",
                    kind="network",
                ) from None
            pause = _FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.75, 1.25)
            await asyncio.sleep(min(max(pause, busy.seconds), _LONGEST_PAUSE))


async def download(
    store: Store,
    key: str,
    version: Version,
    parts: Iterable[range],
    deliver: Callable[[range, int, bytes], None],
) -> None:
    """`deliver` gets each part's bytes once and in order, with the part and their offset."""
    waiting, label = iter(parts), store.label(key)

    async def take(part: range, start: int) -> int:
        """Returns how far it came. Only an answer that brings nothing counts as a failure."""
        position = start
        try:
            async with store.get(key, range(start, part.stop)) as answer:
                if answer.size not in (None, version.size) or answer.tag not in ("", version.tag):
                    raise changed_error(label)
                if answer.start != start and (start, part.stop) != (0, version.size):
                    raise Error(
                        f"The server of {label} does not send parts of a file (it ignores Range). "
                        "Download the file, and convert the copy.",
                        kind="network",
                    )
                if (answer.start or 0) != start:
                    raise BusyError("the server sent another part than was asked for")
                async for chunk in answer.chunks:
                    deliver(part, position, chunk := chunk[: part.stop - position])
                    position += len(chunk)
                    if not chunk:
                        break
            raise BusyError("the server sent no data")
        except BusyError:
            if position == start:
                raise
        return position

    async def take_all(part: range) -> None:
        position = part.start
        while position < part.stop:
            position = await retrying(label, partial(take, part, position), has_answered=True)

    async def connection() -> None:
        for part in waiting:
            await take_all(part)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_IN_FLIGHT):
                group.create_task(connection())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None

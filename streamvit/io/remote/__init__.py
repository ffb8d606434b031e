"""Files on servers, read by ranges. Each kind of server provides a `Store`.

A key is a file's path on its server, with slashes.
"""

from collections.abc import AsyncIterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from streamvit.errors import Error, ExternalError, Kind

# What differs when a file's content does, by its kind, such as "ETag". The best comes first.
Tags = Mapping[str, str]


@dataclass(frozen=True)
class Version:
    size: int
    tags: Tags
    variant: str = ""  # A digest of what else in the address may choose the content.


@dataclass(frozen=True)
class Answer:
    """A server's answer to a request for a range."""

    start: int | None  # None where the server ignores the range, and sends the whole file.
    size: int | None  # Of the whole file.
    tags: Tags
    chunks: AsyncIterable[bytes]


class BusyError(Exception):
    """A failure after which the same request may succeed. Its text has no address to leak."""

    def __init__(
        self,
        reason: str,
        seconds: float = 0,
        *,
        is_unreachable: bool = False,
        verdict: Error | None = None,
    ) -> None:
        super().__init__(reason)
        self.seconds = seconds  # That the server has asked for.
        self.is_unreachable = is_unreachable
        self.verdict = verdict  # Where it will probably last: what to raise after a few attempts.


class RefusedError(ExternalError):
    """A server will not serve this request. That says nothing against what it served before."""

    kind: Kind = "network"


class Store(Protocol):
    """A place that serves files, as plain data so that a tensor can be pickled.

    Its failures are `Error` or `BusyError`.
    """

    def label(self, key: str) -> str:
        """Give a file's address, without anything secret."""

    async def version(self, key: str, *, is_guess: bool) -> Version | None:
        """None where there is no such file. For a guess, one that is forbidden is absent too."""

    async def names(self, key: str) -> Mapping[str, bool]:
        """What a folder holds, each with whether it is a folder. Empty where there is none."""

    def get(self, key: str, span: range) -> AbstractAsyncContextManager[Answer]: ...

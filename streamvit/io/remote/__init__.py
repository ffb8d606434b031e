"""Files on servers, read by ranges. Each kind of server provides a `Store`.

A key is a file's path on its server, with slashes.
"""

from collections.abc import AsyncIterable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from streamvit.errors import Error, ExternalError, Kind

# What differs when a file's content does, by its kind, such as "ETag". The best comes first.
Tags = Mapping[str, str]
Deliver = Callable[[range, int, bytes], None]  # Takes a span, an offset in it and the bytes there.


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


@dataclass
class Pin:
    """The version of a file that a run has found, to which every later answer is held."""

    version: Version
    has_answered: bool = False
    # An answer had no tag of the version's kinds, so the version must be asked for again.
    is_in_doubt: bool = False
    _learnt: dict[str, str] = field(default_factory=dict)  # Tags that only answers have.

    def admits(self, answer: Answer) -> bool:
        """Tell whether an answer is of the pinned version.

        It compares like with like: a HEAD may lack a tag that a GET has, or the reverse.
        """
        known = {**self._learnt, **self.version.tags}
        best = next((kind for kind in answer.tags if kind in known), None)
        if answer.size not in (None, self.version.size):
            return False
        if best and answer.tags[best] != known[best]:
            return False
        self._learnt = {**answer.tags, **self._learnt}
        self.has_answered = True
        if self.version.tags and answer.tags.keys().isdisjoint(self.version.tags):
            self.is_in_doubt = True
        return True


@dataclass(eq=False)
class BusyError(Exception):
    """A failure after which the same request may succeed."""

    reason: str  # It has no address to leak.
    seconds: float = 0  # That the server has asked for.
    is_unreachable: bool = False
    verdict: Error | None = None  # Where it will probably last: what to raise after a few attempts.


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
        """Find a file's version, or None if it is absent. For a guess, so is a forbidden one."""

    async def names(self, key: str) -> Mapping[str, bool]:
        """List a folder's names, each with whether it is a folder. An absent one has none."""

    def get(self, key: str, span: range) -> AbstractAsyncContextManager[Answer]: ...

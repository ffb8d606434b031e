"""Where an output goes, and what it may replace. `disk/` and `bucket/` each have one kind."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from streamvit.engine.journal import Journal
from streamvit.engine.plan import Plan, Stamps, check_unchanged
from streamvit.errors import Error, ExternalError
from streamvit.io.remote.paths import Location

# The entries of a folder that make up an older checkpoint, the one that lists the others first.
Older = Callable[[Location], Sequence[Location]]


class Guard(Protocol):
    """What the job knows of the files that it reads, and of those that must not be lost."""

    def check_replacing(self, plan: Plan, entries: Sequence[Location]) -> None:
        """Refuse to publish the plan in place of these files and folders, even on request."""

    def check_unchanged(self, plan: Plan) -> None:
        """Refuse to publish the plan if a file that decided it has changed since."""


@dataclass(frozen=True)
class Destination(ABC):
    path: Location
    home: Location  # The folder that its files lie in: the output itself, or else its parent.
    older: Older | None  # None for one file. In the home, what it does not list stays.
    overwrite: bool
    guard: Guard

    @property
    def is_folder(self) -> bool:
        return self.home == self.path

    @abstractmethod
    def check(self, plan: Plan) -> None:
        """Refuse what `publishing` would refuse, and touch nothing."""

    @abstractmethod
    def publishing(self, plan: Plan) -> AbstractContextManager[Journal]:
        """Open a journal to make the plan's files in, and publish them if all ends well."""

    @abstractmethod
    def present_files(self) -> Sequence[Location]:
        """List the files that publishing would replace."""

    @abstractmethod
    def clear_work(self) -> None:
        """Remove what a run has left that was killed once its output was published."""

    def _check_sources(self, plan: Plan, stamps: Stamps) -> None:
        check_unchanged(stamps)
        self.guard.check_unchanged(plan)


def work_name(output: str = "") -> str:
    """Name the hidden folder that lies beside this output, or else inside an output folder."""
    return f".streamvit-{zlib.crc32(os.fsencode(output)):08x}"


def spoils_work(error: BaseException) -> bool:
    """Is it a fault of the input, which would only come again? Otherwise a run can go on."""
    if not isinstance(error, Error) or isinstance(error, ExternalError):
        return False
    return error.kind in ("damaged", "unsupported")


def say_work_is_kept(error: BaseException, place: Location) -> None:
    error.add_note(f"The same command goes on from the work that is kept in {place}.")

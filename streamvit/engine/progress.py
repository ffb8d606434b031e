"""What the engine tells its caller while it works."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Progress:
    done: int
    total: int
    tensor: str
    resumed: int = 0  # The part of `done` that is an earlier run's.


OnProgress = Callable[[Progress], None]


def ignore(progress: Progress) -> None:
    pass

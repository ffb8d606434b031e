"""The answer that tensors make no model, or that a model does not go into a table."""

from collections.abc import Callable
from dataclasses import dataclass
from traceback import clear_frames
from typing import TypeVar

from streamvit.dialects.table import Table
from streamvit.errors import Error, ExternalError

T = TypeVar("T")


@dataclass(frozen=True)
class Misfit:
    """The reason that no model fits, as a value. A job that can do without a model goes on."""

    refusal: Error  # For a caller that cannot.
    table: Table | None = None  # That the names fit, if some do.


def required(answer: T | Misfit) -> T:
    """Return what was found, or refuse the job for its misfit."""
    if isinstance(answer, Misfit):
        raise answer.refusal
    return answer


def trial(check: Callable[[], T]) -> T | Misfit:
    """Run the checks of shapes and configs that conversions share, for an answer either way.

    A failure of the disk or the network says nothing of the model, and is not an answer.
    """
    try:
        return check()
    except ExternalError:
        raise
    except Error as error:
        clear_frames(error.__traceback__)  # They hold a record for every tensor.
        return Misfit(error)

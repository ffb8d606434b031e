"""The one exception that callers see, and the wording that its messages share."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from errno import EACCES, EDQUOT, EFBIG, ENOENT, ENOSPC, EPERM, EROFS
from itertools import islice

_REMEDIES = {
    ENOENT: "Check the path.",
    **dict.fromkeys([EACCES, EPERM, EROFS], "Check its permissions, or choose another path."),
    **dict.fromkeys([ENOSPC, EDQUOT], "Free some space, or write to another disk."),
    EFBIG: "Write a folder of smaller files, with --max-shard-size.",
}


class Error(Exception):
    """A refusal or a failure. The message says what is wrong, where, and what to do."""


class TransientError(Error):
    """The fault is the system's and not the input's, so the same job may succeed later."""


class DamagedError(Error):
    """A file contradicts itself."""


@contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turn the system's errors into ours. `action` completes "Cannot ..."."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the path and its disk, and try again.")
        message = f"Cannot {action}: {error.strerror or error}. {remedy}"
        raise TransientError(" ".join([message, *getattr(error, "__notes__", ())])) from error


def message_of(error: BaseException) -> str:
    match error:
        case Error():
            message = str(error)
        case MemoryError():
            message = "Out of memory. Use a lower --max-memory or fewer --threads."
        case KeyboardInterrupt():
            message = "Interrupted."
        case _:
            message = f"{error!r}. This is a bug of streamvit's: please report it."
    return " ".join([message, *getattr(error, "__notes__", ())])


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, quoted. `names` may be endless."""
    shown = [repr(name) for name in islice(names, most + 1)]
    return ", ".join(shown[:most]) + (" and more" if len(shown) > most else "")


def nearest(text: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(text, list(choices), n=1, cutoff=likeness)), None)


def choose(option: str, given: str, choices: Collection[str]) -> str:
    """The choice that `given` spells in any letter case."""
    spelled = str(given).strip().lower()
    if spelled in choices:
        return spelled
    hint = f" Did you mean {meant}?" if (meant := nearest(spelled, choices)) else ""
    raise Error(f"Unknown {option} {given!r}.{hint} The choices are: {', '.join(choices)}.")

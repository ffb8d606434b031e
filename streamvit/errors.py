"""The one exception that callers see, its kinds, and the wording that its messages share."""

import errno
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from itertools import islice
from typing import Any, Literal

_REMEDIES = {
    errno.ENOENT: "Check the path.",
    **dict.fromkeys(
        [errno.EACCES, errno.EPERM, errno.EROFS], "Check its permissions, or choose another path."
    ),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT], "Free some space, or write to another disk."),
    errno.EFBIG: "Write a folder of smaller files, with --max-shard-size.",
}
# What a busy system or a network disk may get over by itself. A missing file or a full disk stays.
_PASSING = {
    *(errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.EMFILE, errno.ENFILE, errno.ENOMEM),
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ECONNABORTED, errno.ECONNRESET),
    *(errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}


Kind = Literal[
    "usage",
    "not-found",
    "exists",
    "unsupported",
    "damaged",
    "memory",
    "disk",
    "network",
    "doubt",
    "warning",
    "internal",
]
_KINDS: dict[int, Kind] = {
    errno.ENOENT: "not-found",
    errno.ENOTDIR: "not-found",
    errno.ENOMEM: "memory",
}


class Error(Exception):
    """A refusal or a failure. The message says what is wrong, where, and what to do."""

    kind: Kind = "unsupported"

    def __init__(self, *message: object, kind: Kind | None = None) -> None:
        super().__init__(*message)
        self.kind = kind or self.kind


class UsageError(Error):
    """An option is wrong or missing, or a file that the user wrote has a mistake."""

    kind = "usage"


class NotFoundError(Error):
    kind = "not-found"


class DamagedError(Error):
    """A file contradicts itself, or another file of its checkpoint."""

    kind = "damaged"


class ConfigError(DamagedError):
    """A config does not fit the tensors, or has a value that cannot be."""


class ExistsError(Error):
    """An older output is in the way. A batch file spells the remedy otherwise."""

    kind = "exists"

    def __init__(self, path: object, remedy: str = "Use --overwrite") -> None:
        super().__init__(f"{path} exists. {remedy} to replace it, or choose another output.")
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as a plain `Error`, since unpickling would take the message for a path."""
        return Error, self.args, {"kind": self.kind}


class ExternalError(Error):
    """The fault is the system's and not the input's, so the work that is done stays good."""

    kind: Kind = "disk"


class TransientError(ExternalError):
    """It may pass by itself, so the same job is worth another try."""


class LockedError(TransientError):
    """Another run is writing the output, or a cluster's lost worker has not yet ended."""

    kind: Kind = "exists"


@contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turn the system's errors into ours. `action` completes "Cannot ..."."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the path and its disk, and try again.")
        message = f"Cannot {action}: {error.strerror or error}. {remedy}"
        message = " ".join([message, *getattr(error, "__notes__", ())])
        failure = TransientError if error.errno in _PASSING else ExternalError
        raise failure(message, kind=_KINDS.get(error.errno or 0)) from error


def changed_error(source: object) -> Error:
    return DamagedError(f"{source} changed while it was being read. Run again once it is complete.")


def require(module: str, extra: str, needed_by: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"{needed_by} needs the {extra} extra ({error}). In a clone of streamvit, run: "
            f"pip install '.[{extra}]'"
        ) from None


def kind_of(error: Exception) -> Kind:
    if isinstance(error, Error):
        return error.kind
    return "memory" if isinstance(error, MemoryError) else "internal"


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
    """Quote the first few names for a message. `names` may be endless."""
    shown = [repr(name) for name in islice(names, most + 1)]
    return ", ".join(shown[:most]) + (" and more" if len(shown) > most else "")


def nearest(text: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(text, list(choices), n=1, cutoff=cutoff)), None)


def choose(option: str, given: str, choices: Collection[str]) -> str:
    """Return the choice that `given` spells in any letter case, or refuse it."""
    spelled = str(given).strip().lower()
    if spelled in choices:
        return spelled
    hint = f" Did you mean {meant}?" if (meant := nearest(spelled, choices)) else ""
    raise UsageError(f"Unknown {option} {given!r}.{hint} The choices are: {', '.join(choices)}.")

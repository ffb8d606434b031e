"""Printing that neither a file's names nor a broken pipe can turn into harm."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO


def printable(text: str) -> str:
    """Escape control characters, which could move the cursor or forge a line of a log."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def log(line: str) -> None:
    """Print to stderr. That nobody is listening is no reason to stop a conversion."""
    with suppress(OSError), flushing(sys.stderr):
        print(printable(line), file=sys.stderr)


@contextmanager
def flushing(stream: TextIO) -> Iterator[None]:
    """Raise a failure to print here and once, instead of at the interpreter's exit."""
    try:
        yield
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as void:
            os.dup2(void.fileno(), stream.fileno())
        raise

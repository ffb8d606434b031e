"""The command line. Nothing outside this package prints."""

import gc
import io
import os
import signal
import sys
from typing import NoReturn

from streamvit.cli.printing import exit_statuses
from streamvit.io import system

# A cancelled CI job and a closed terminal deserve the same clean-up as Ctrl-C.
_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> None:
    system.limit_address_space()
    gc.set_threshold(20_000)  # Imports and plans make many objects, and little garbage.
    _prepare_streams()
    for number in _STOPPING_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _interrupt)
    try:
        with exit_statuses():
            from streamvit.cli.commands import app  # NumPy must find the limits in place.

            app(prog_name="streamvit")
    finally:
        gc.freeze()  # Spares the exit a last search for garbage.


def _interrupt(*details: object) -> NoReturn:
    for number in _STOPPING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Let the clean-up finish.
    raise KeyboardInterrupt


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # It was closed, as by `2>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

"""The command line. Nothing outside this package prints."""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from streamvit.cli.printing import Warnings, exit_statuses, flushing
from streamvit.errors import explaining

# A cancelled CI job and a closed terminal deserve the same clean-up as Ctrl-C.
_STOPPING_SIGNALS = [
    each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


def main() -> None:
    gc.set_threshold(20_000)  # Imports and plans make many objects, and little garbage.
    _prepare_streams()
    logging.getLogger("streamvit").addHandler(Warnings())
    try:
        with exit_statuses():
            for number in _STOPPING_SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    signal.signal(number, _interrupt)
            app = _load_commands()
            # Each command explains its own failures. What is left is typer's printing.
            with explaining("print"), suppress(BrokenPipeError), flushing(sys.stdout):
                app(prog_name="streamvit")
    finally:
        gc.freeze()  # Spares the exit a last search for garbage.


def _load_commands() -> Callable[..., object]:
    from streamvit.io import system  # It refuses Windows.

    system.limit_address_space()  # NumPy must find the limits in place.
    # A signal waits meanwhile, since an import may swallow it or turn it into another error.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING_SIGNALS)
    try:
        from streamvit.cli.commands import app
    except Exception as error:
        if limit := system.address_space():
            raise system.address_space_error(limit) from error
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return app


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

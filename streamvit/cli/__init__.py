"""The command line. Nothing outside this package prints."""

import signal

from streamvit.engine import system


def main() -> None:
    system.limit_address_space()
    # A CI runner cancels a job with SIGTERM, which deserves the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from streamvit.cli.commands import app

        app(prog_name="streamvit")
    except KeyboardInterrupt:
        raise SystemExit(130) from None

"""Run the real command."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

COMMAND = [sys.executable, "-m", "streamvit"]

# The command is the child of a small process, since it would inherit pytest's own ru_maxrss.
MEASURE = """
import pathlib, resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
pathlib.Path("peak").write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)
"""


def streamvit(*arguments, limits=None, **options):
    """`limits` are options for the shell's ulimit."""
    shell = ["bash", "-c", f'ulimit {limits} && exec "$@"', "-"] if limits else []
    command = [*shell, *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def on_a_terminal(*arguments):
    """The exit status, and all that a terminal of 80 columns is sent."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    environment = {"TERM": "xterm", "LANG": "C.UTF-8"}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **streams, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return process.returncode, shown


def peak_of(*arguments):
    """The kernel's figure in MiB, for a command that succeeds."""
    command = [sys.executable, "-c", MEASURE, *COMMAND, *map(str, arguments)]
    subprocess.run(command, check=True, timeout=300)
    peak = int(Path("peak").read_text()) / 1024
    print(f"Peak: {peak:.0f} MiB for", *arguments)
    return peak


def peak_mebibytes(*arguments):
    return peak_of("run", *arguments, "--overwrite")

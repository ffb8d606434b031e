"""What goes wrong before a command has begun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import processes


def customised(code):
    """An environment in which Python runs this code first."""
    Path("sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": str(Path.cwd())}


_SIGNAL_IN_PARSING = """
import signal, sys
def watch(frame, event, argument):
    if frame.f_code.co_name == "parse_args":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGTERM)
sys.setprofile(watch)
"""
# An extension module may report any failure in its own imports as an ImportError.
_SIGNAL_IN_AN_IMPORT = """
import signal, sys
class Finder:
    def find_spec(name, *rest):
        if name == "numpy":
            try:
                signal.raise_signal(signal.SIGTERM)
            except BaseException:
                raise ImportError from None
sys.meta_path.insert(0, Finder)
"""


@pytest.mark.parametrize(
    "code", [_SIGNAL_IN_PARSING, _SIGNAL_IN_AN_IMPORT], ids=["parse", "import"]
)
@pytest.mark.slow
def test_an_early_signal_is_an_interruption(code):
    assert processes.streamvit("diff", "a", "b", env=customised(code)).returncode == 130


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_a_full_stdout(option):
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [*processes.COMMAND, option], stdout=full, stderr=subprocess.PIPE, text=True
        )
    [line] = result.stderr.splitlines()
    assert (result.returncode, line[:29]) == (2, "error: Cannot print: No space")


@pytest.mark.parametrize("kibibytes", [60_000, 90_000])
def test_too_little_address_space(kibibytes):
    result = processes.streamvit("diff", "a", "b", limits=f"-v {kibibytes}")
    [line] = result.stderr.splitlines()
    assert (result.returncode, "Raise `ulimit -v`" in line) == (2, True)


def test_windows_is_sent_to_wsl():
    windows = customised(
        "import _signal, sys; del _signal.SIGHUP, _signal.pthread_sigmask\n"
        "sys.modules.update(fcntl=None, resource=None)"
    )
    result = processes.streamvit("--help", env=windows)
    [line] = result.stderr.splitlines()
    assert (result.returncode, "WSL" in line) == (2, True)
    code = "import streamvit\ntry: streamvit.convert\nexcept streamvit.Error as error: print(error)"
    assert b"WSL" in subprocess.check_output([sys.executable, "-c", code], env=windows)

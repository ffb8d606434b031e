"""Tab, in a real bash with the script that the manual says to load."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def completed(line):
    """The words that the line has after a tab. The command itself is not run."""
    Path("rc").write_text('eval "$(streamvit --show-completion)"')
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TERM": "dumb"}
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(["bash", "--rcfile", "rc", "-i"], **streams, env=environment) as shell:
        os.close(theirs)
        shown = b""
        while b"$ " not in shown and b"# " not in shown:
            shown += os.read(ours, 4096)
        # Ctrl-A goes to the start of the line.
        os.write(ours, f"{line}\t\x01echo >words \nexit\n".encode())
        with suppress(OSError):
            while os.read(ours, 4096):
                pass
    os.close(ours)
    assert shell.returncode == 0
    return Path("words").read_text().split()


@pytest.mark.parametrize(
    ("typed", "word"),
    [
        ("ver", "verify"),
        ("run a b --tar", "--target"),
        ("run a b --target mind", "mindspore"),
        ("verify a b --source llava-o", "llava-original"),
        ("run a b --dtype bfl", "bfloat16"),
        ("run a b --format orb", "orbax"),
        ("run chec", "checkpoints/"),
        ("diff a checkpoints/l", "checkpoints/last.pth"),
        ("run a b --like checkpoints/", "checkpoints/last.pth"),
    ],
)
def test_a_word_is_completed(typed, word):
    Path("checkpoints").mkdir()
    Path("checkpoints/last.pth").touch()
    assert completed(f"streamvit {typed}") == ["streamvit", *typed.split()[:-1], word]

"""Draw the README's picture: a real run on a terminal, midway and at its end.

    python -m bench.picture docs/run.svg

It needs 29 GB free under scratch/, for LLaVA-7B with random weights.
"""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import tempfile
import termios
from collections.abc import Iterator
from contextlib import suppress
from html import escape
from itertools import groupby
from pathlib import Path

import pyte

from bench.samples import SAMPLES

COMMAND = "streamvit run llava-hf/ out.ckpt --target mindspore"
_COLUMNS, _ROWS = 100, 24
_WIDTH, _HEIGHT, _MARGIN = 8.4, 18, 14

Line = list[pyte.screens.Char]


def frames(folder: Path) -> Iterator[list[Line]]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    environment = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
    command, sent = [sys.executable, "-m", *COMMAND.split()], b""
    with subprocess.Popen(command, cwd=folder, env=environment, **streams), suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 4096):
            sent += chunk
    screen = pyte.Screen(_COLUMNS, _ROWS)
    stream = pyte.ByteStream(screen)
    stream.feed(f"$ {COMMAND}\r\n".encode())
    for piece in re.split(rb"(?=\r\x1b\[2K)", sent):  # Each frame starts by erasing the last.
        stream.feed(piece)
        used = [row for row, text in enumerate(screen.display) if text.strip()]
        yield [[screen.buffer[row][column] for column in range(_COLUMNS)] for row in used]


def panel(lines: list[Line], top: float) -> Iterator[str]:
    height = len(lines) * _HEIGHT + 2 * _MARGIN - 4
    yield f'<rect y="{top}" width="100%" height="{height}" rx="6" fill="#1b1f24"/>'
    for number, line in enumerate(lines, start=1):
        column, baseline = 0, top + _MARGIN - 6 + number * _HEIGHT
        for (colour, bold), run in groupby(line, lambda each: (each.fg, each.bold)):
            text = "".join(each.data for each in run)
            if shown := text.rstrip():
                fill = "#d7dce2" if colour == "default" else f"#{colour}"
                weight = ' font-weight="bold"' * bold
                yield (
                    f'<text x="{_MARGIN + column * _WIDTH:.1f}" y="{baseline}" fill="{fill}"'
                    f'{weight} textLength="{len(shown) * _WIDTH:.1f}">{escape(shown)}</text>'
                )
            column += len(text)


def main() -> None:
    Path("scratch").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="scratch") as folder:
        SAMPLES["llava-full"](Path(folder, "llava-hf"))
        shown = list(frames(Path(folder)))
    midway, last = shown[len(shown) * 3 // 5], shown[-1][1:]
    split = len(midway) * _HEIGHT + 2 * _MARGIN + 2
    size = _COLUMNS * _WIDTH + 2 * _MARGIN, split + len(last) * _HEIGHT + 2 * _MARGIN - 4
    Path(sys.argv[1]).write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size[0]:.0f} {size[1]}" '
        'font-family="monospace" font-size="14" xml:space="preserve">\n'
        + "\n".join([*panel(midway, 0), *panel(last, split), "</svg>\n"])
    )


main()

"""Fuzz one target under atheris, and keep going after a finding.

    python -m fuzz.worker TARGET FOLDER SECONDS

FOLDER has the corpus. It gets the findings, and a tally of executions and CPU seconds.
"""

import os
import re
import resource
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

import atheris

with atheris.instrument_imports(include=["streamvit"]):
    import streamvit.api
    from streamvit.io import limits

from fuzz import mutations
from fuzz.targets import TARGETS

_LONGEST_INPUT = 16384
_MOST_SECONDS = 3  # Of CPU time for one input, so that a busy machine is no hang.
_MOST_MEBIBYTES = 512
_MOST_ENTRIES = 5000  # Lowered, so that work which the limits allow is no hang.
_TALLY_SECONDS = 5


class Hang(BaseException):
    """An input has taken too long. No parser's `except` can swallow this."""


def _interrupt(*_: object) -> NoReturn:
    raise Hang


class Worker:
    def __init__(self, target: str, folder: Path, seconds: float) -> None:
        self._target = TARGETS[target]
        self._folder = folder
        self._executions = 0
        self._tallied = time.process_time()
        self._end = self._tallied + seconds

    def run(self, data: bytes) -> None:
        scratch = self._folder / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            try:
                signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
                self._target(data, scratch)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except streamvit.Error:
            pass
        except (Exception, Hang) as error:
            self._record(data, error)
        self._tally()

    def _record(self, data: bytes, error: BaseException) -> None:
        """Keep the shortest input for each kind of exception from each function."""
        frames = traceback.extract_tb(error.__traceback__)
        *_, last = frames[0], *(each for each in frames if "/streamvit/" in each.filename)
        name = f"{type(error).__name__}-{Path(last.filename).stem}-{last.name.strip('<>')}"
        path = self._folder / "findings" / name
        if not path.exists() or len(data) < path.stat().st_size:
            path.write_bytes(data)
            path.with_suffix(".txt").write_text(
                "".join(traceback.format_exception(error)), errors="backslashreplace"
            )

    def _tally(self) -> None:
        self._executions += 1
        now = time.process_time()
        if now >= min(self._tallied + _TALLY_SECONDS, self._end):
            with (self._folder / "tally").open("a") as tally:
                print(self._executions, now - self._tallied, file=tally)
            self._executions, self._tallied = 0, now
            if now >= self._end:
                os._exit(0)  # libFuzzer's own limit is on wall time.


def _mutate(data: bytes, longest: int, seed: int) -> bytes:
    return (mutations.swapped(data, seed) or atheris.Mutate(data, longest))[:longest]


def _dictionary(target: str) -> str:
    """List the words that the parsers look for."""
    package = Path(streamvit.__file__).parent / ("dialects" if target == "recipe" else "formats")
    source = "".join(path.read_text() for path in sorted(package.rglob("*.py")))
    return "\n".join(sorted(set(re.findall(r'"[\w.{}-]{2,40}"', source, re.ASCII))))


def main(target: str, folder: Path, seconds: float) -> None:
    (folder / "findings").mkdir(exist_ok=True)
    (folder / "dictionary").write_text(_dictionary(target))
    limits.MOST_ENTRIES = _MOST_ENTRIES
    signal.signal(signal.SIGPROF, _interrupt)
    # Memory that is claimed and never touched raises MemoryError. libFuzzer watches the rest.
    resource.setrlimit(resource.RLIMIT_DATA, (4 * _MOST_MEBIBYTES << 20,) * 2)
    options = [
        f"-max_len={_LONGEST_INPUT}",
        f"-rss_limit_mb={_MOST_MEBIBYTES}",
        f"-dict={folder}/dictionary",
        f"-artifact_prefix={folder}/findings/",
    ]
    worker = Worker(target, folder, seconds)
    arguments = [sys.argv[0], str(folder / "corpus"), *options]
    atheris.Setup(arguments, worker.run, custom_mutator=_mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))

"""Time one whole process. This one stays small, since a child inherits its parent's peak."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_LEAST_FREE = 1 << 30


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak: int


def memory(field: str) -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def files_of(source: Path) -> list[Path]:
    return sorted(filter(Path.is_file, source.rglob("*"))) if source.is_dir() else [source]


def set_cache(source: Path, cached: bool) -> None:
    """Leave all of the source in the page cache, or none of it, and nothing waiting for disk."""
    os.sync()
    buffer = bytearray(1 << 20)
    for path in files_of(source):
        with path.open("rb", buffering=0) as file:
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cached and file.readinto(buffer):
                pass


def run(command: Sequence[str | Path], outputs: Path) -> Cost | None:
    """The command and a sync. None if it had to be stopped, for lack of memory."""
    outputs.mkdir()
    ended, starved = threading.Event(), threading.Event()
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

        def watch() -> None:
            while not ended.wait(0.1):
                if memory("MemAvailable") < _LEAST_FREE:
                    starved.set()
                    os.killpg(process.pid, signal.SIGKILL)
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            ended.set()
        os.sync()
        seconds, process.returncode = time.perf_counter() - started, status
        has_output = any(outputs.iterdir())
        shutil.rmtree(outputs)
        if starved.is_set():
            return None
        if status or not has_output:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode()}")
    return Cost(seconds, usage.ru_maxrss * 1024)

"""The baseline: a copy that is as fast as any that we found.

    python -m bench.copy SOURCE FOLDER

`cp` fills the page cache and only then waits for the disk, which can take several times as long.
Here each stretch is sent to the disk at once, and leaves the cache when it has arrived.
"""

import ctypes
import os
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

_STRETCH = 4 << 20
_THREADS = 2
_IN_FLIGHT = 8  # For each thread.
_START, _FINISH = 2, 7  # Flags of sync_file_range.

_sync_range = ctypes.CDLL(None).sync_file_range
_sync_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


def _copy_stretches(source: int, output: int, offsets: range) -> None:
    memory, sent = memoryview(bytearray(_STRETCH)), deque()
    for offset in offsets:
        count = os.preadv(source, [memory], offset)
        os.pwrite(output, memory[:count], offset)
        _sync_range(output, offset, count, _START)
        sent.append(offset)
        if len(sent) > _IN_FLIGHT:
            oldest = sent.popleft()
            _sync_range(output, oldest, _STRETCH, _FINISH)
            os.posix_fadvise(output, oldest, _STRETCH, os.POSIX_FADV_DONTNEED)


def copy_file(path: Path, folder: Path) -> None:
    offsets = range(0, path.stat().st_size, _STRETCH)
    with path.open("rb") as source, (folder / path.name).open("wb") as output:
        if offsets:
            os.posix_fallocate(output.fileno(), 0, offsets.stop)
        shares = [offsets[thread::_THREADS] for thread in range(_THREADS)]
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(partial(_copy_stretches, source.fileno(), output.fileno()), shares))
        os.fsync(output.fileno())


if __name__ == "__main__":
    from bench.processes import files_of

    for each in files_of(Path(sys.argv[1])):
        copy_file(each, Path(sys.argv[2]))

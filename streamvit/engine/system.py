"""All that depends on the operating system. Linux's calls are accelerators, and never needed."""

import ctypes
import errno
import fcntl
import os
import resource
import sys
import threading
from contextlib import suppress
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_STATUS = Path("/proc/self/status")

_WAIT_BEFORE, _WRITE, _WAIT_AFTER = 1, 2, 4  # sync_file_range's flags.
_M_ARENA_MAX = -8
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# Any other error means that the file system lacks the call. These are reported only once, so
# to ignore one here would hide it from the final fsync.
_REAL_FAILURES = {errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def reserve(descriptor: int, size: int) -> None:
    """Claim a file's space at once, so that a full disk shows before the work is done."""
    # posix_fallocate would fall back to writing every block.
    _try_call("fallocate", descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def start_write_back(descriptor: int, start: int, stop: int) -> None:
    _sync_range(descriptor, start, stop, _WRITE)


def finish_write_back(descriptor: int, start: int, stop: int) -> None:
    """Wait for the disk, then free the pages, which would push the source out of the cache."""
    if _sync_range(descriptor, start, stop, _WAIT_BEFORE | _WRITE | _WAIT_AFTER):
        os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)


def _sync_range(descriptor: int, start: int, stop: int, flags: int) -> bool:
    span = ctypes.c_int64(start), ctypes.c_int64(stop - start)
    return _try_call("sync_file_range", descriptor, *span, flags)


def exchange(one: Path, other: Path) -> bool:
    """Have two entries trade names in one step, if the system can."""
    paths = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return _try_call("renameat2", *paths, _RENAME_EXCHANGE)


def try_lock(descriptor: int) -> bool:
    """False if another holds it. It lasts until the file is closed, or the process dies."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # This file system has no locks.
    return True


def sync_folder(folder: Path) -> None:
    # Not every file system can, and the files themselves are already safe.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _try_call(name: str, *arguments: object) -> bool:
    function = getattr(_LIBC, name, None)
    if function is None:
        return False
    if function(*arguments) == 0:
        return True
    if (code := ctypes.get_errno()) in _REAL_FAILURES:
        raise OSError(code, os.strerror(code))
    return False


def limit_address_space() -> None:
    """Keep threads small under `ulimit -v`. This is for a whole process, before NumPy loads.

    By default each of ours reserves 72 MiB, and OpenBLAS starts one of 40 for each processor.
    """
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threading.stack_size(1 << 20)
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)


def processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def resident_memory() -> int:
    return _status("VmRSS") or peak_memory()


def peak_memory() -> int:
    # ru_maxrss is the second choice, because a child inherits its parent's.
    unit = 1 if sys.platform == "darwin" else 1024
    return _status("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _status(field: str) -> int | None:
    with suppress(OSError):
        for line in _STATUS.read_bytes().splitlines():
            if line.startswith(f"{field}:".encode()):
                return int(line.split()[1]) * 1024
    return None

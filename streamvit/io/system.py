"""All that depends on the operating system. Linux's calls are accelerators, and never needed."""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from importlib import import_module
from itertools import repeat
from math import ceil
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from streamvit.errors import Error, explaining
from streamvit.sizes import MIB, show_size

try:
    import fcntl
    import resource
except ImportError:
    raise Error("streamvit needs Linux or macOS. On Windows, run it in WSL.") from None

if TYPE_CHECKING:  # `limit_address_space` must run before NumPy is imported.
    from numpy.typing import NDArray

_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_STATUS = Path("/proc/self/status")

_WAIT_BEFORE, _WRITE, _WAIT_AFTER = 1, 2, 4  # sync_file_range's flags.
_M_ARENA_MAX = -8
_READ_AHEAD = MIB // 2
_LEAST_ADDRESS_SPACE = 128 * MIB
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# Any other error means that the file system lacks the call. These are reported only once, so
# to ignore one here would hide it from the final fsync.
_REAL_FAILURES = {errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

# A container's limits are in its control groups, of either version.
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_UNLIMITED = 1 << 60  # Version 1 has a huge number where version 2 has "max".


def read_at(descriptor: int, offset: int, out: memoryview) -> None:
    """Fill `out` from a file, or raise EOFError."""
    while out:
        count = os.preadv(descriptor, [out], offset)
        if count == 0:
            raise EOFError
        out, offset = out[count:], offset + count


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def read_ahead(descriptor: int, offset: int, size: int) -> None:
    """Hint that these bytes are wanted soon. Linux cuts that to about one read of its disk."""
    with suppress(AttributeError, OSError):
        for start in range(offset, offset + size, _READ_AHEAD):
            os.posix_fadvise(descriptor, start, _READ_AHEAD, os.POSIX_FADV_WILLNEED)


# A tile of a large matrix takes a call for each of its rows. These two keep that loop out of
# Python, where it would cost more than the calls, and have the threads queue for the GIL.
def read_rows(descriptor: int, offsets: range, rows: "NDArray[Any]") -> None:
    if sum(map(os.preadv, repeat(descriptor), zip(rows), offsets)) < rows.nbytes:
        for offset, row in zip(offsets, rows, strict=True):
            read_at(descriptor, offset, row.data)


def write_rows(descriptor: int, offsets: range, rows: "NDArray[Any]") -> None:
    if sum(map(os.pwrite, repeat(descriptor), rows, offsets)) < rows.nbytes:
        for offset, row in zip(offsets, rows, strict=True):
            write_at(descriptor, offset, row.data)


def map_window(descriptor: int, span: range) -> memoryview | None:
    """Map a stretch of a file until the last view of it is gone. None where that fails."""
    skipped = span.start % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    try:
        window = mmap.mmap(
            descriptor, skipped + len(span), flags, mmap.PROT_READ, offset=span.start - skipped
        )
    except (OSError, ValueError):  # The file system cannot map, or the file has become too short.
        return None
    return memoryview(window)[skipped:]


def is_cached(descriptor: int, offset: int) -> bool:
    """Tell whether this byte can be read without the disk. True where the system will not say."""
    try:
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except (AttributeError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return True


def scratch_file(folder: Path | None) -> IO[bytes]:
    """Open a temporary file in `folder`, or else in the system's own."""
    return tempfile.TemporaryFile(dir=folder)


def using_scratch(folder: Path | None) -> AbstractContextManager[None]:
    return explaining(f"use a scratch file in {folder or tempfile.gettempdir()}")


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
    """Lock a file until it is closed or the process dies. False if another holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # This file system has no locks.
    return True


def sync_file(descriptor: int) -> None:
    """Return once the file is on the disk. On macOS, `fsync` leaves it in the drive's cache."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, command)
            return
        except OSError as error:
            if error.errno in _REAL_FAILURES:
                raise
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    # Not every file system can, and the files themselves are already safe.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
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
    # With less, OpenBLAS would end the process as it loads, and with status 1.
    if (limit := address_space()) and limit < _LEAST_ADDRESS_SPACE:
        raise address_space_error(limit)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    threading.stack_size(1 << 20)
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def address_space() -> int | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def free_address_space() -> int | None:
    """Say how much `ulimit -v` still allows, or None where there is no limit or no telling."""
    limit = address_space()
    used = limit and _status("VmSize")
    return limit - used if limit and used else None


def address_space_error(limit: int) -> Error:
    return Error(
        f"streamvit's libraries cannot load in {show_size(limit)} of address space. Raise "
        "`ulimit -v` to 1 GiB, and bound the memory with --max-memory.",
        kind="memory",
    )


@cache
def keep_free_memory() -> None:
    """Have glibc keep a kernel's temporaries, which would else be faulted in for each piece.

    glibc learns from a freed block: it then keeps smaller ones, up to twice its size in all.
    """
    bytes(8 * MIB)


def return_free_memory() -> None:
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)


def processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def resident_memory() -> int:
    if resident := _status("VmRSS"):
        return resident
    if sys.platform == "linux":  # /proc is not mounted, and nothing else tells.
        return peak_memory()
    return int(import_module("psutil").Process().memory_info().rss)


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


def container_processors() -> int | None:
    quotas = [_numbers(folder, "cpu.max") for folder in _groups("")]
    quotas += [_numbers(each, "cpu.cfs_quota_us", "cpu.cfs_period_us") for each in _groups("cpu")]
    return min((ceil(each[0] / each[1]) for each in quotas if len(each) == 2), default=None)


def container_memory() -> int | None:
    limits = [_numbers(folder, "memory.max", "memory.high") for folder in _groups("")]
    limits += [_numbers(folder, "memory.limit_in_bytes") for folder in _groups("memory")]
    return min((limit for each in limits for limit in each), default=None)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup and all above it. In a container, only the top one may exist."""
    with suppress(OSError, ValueError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (_GROUPS / controller / each for each in (path, *path.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    words = []
    for name in names:
        with suppress(OSError, ValueError):
            words += (folder / name).read_text().split()
    return [int(word) for word in words if word.isdecimal() and 0 < int(word) < _UNLIMITED]

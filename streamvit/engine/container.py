"""The limits of a container, from its control groups of either version."""

from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")
_UNLIMITED = 1 << 60  # Version 1 has a huge number where version 2 has "max".


def processor_limit() -> int | None:
    quotas = [_numbers(folder, "cpu.max") for folder in _folders("")]
    quotas += [_numbers(each, "cpu.cfs_quota_us", "cpu.cfs_period_us") for each in _folders("cpu")]
    return min((ceil(each[0] / each[1]) for each in quotas if len(each) == 2), default=None)


def memory_limit() -> int | None:
    limits = [_numbers(folder, "memory.max", "memory.high") for folder in _folders("")]
    limits += [_numbers(folder, "memory.limit_in_bytes") for folder in _folders("memory")]
    return min((limit for each in limits for limit in each), default=None)


def _folders(controller: str) -> Iterator[Path]:
    """The process's group and all above it. Inside a container, only the top one may exist."""
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (_ROOT / controller / each for each in (path, *path.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    words = []
    for name in names:
        with suppress(OSError, ValueError):
            words += (folder / name).read_text().split()
    return [int(word) for word in words if word.isdecimal() and 0 < int(word) < _UNLIMITED]

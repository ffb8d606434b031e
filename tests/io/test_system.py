import errno
import fcntl
import mmap
import os
import sys
from pathlib import Path

import pytest

from streamvit.engine.budget import MemoryUse, choose_budget
from streamvit.io import system


@pytest.fixture
def control_groups(monkeypatch):
    def make(membership, files):
        for name, content in {"membership": membership, **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{content}\n")

    monkeypatch.setattr(system, "_OWN_GROUPS", Path("membership"))
    monkeypatch.setattr(system, "_GROUPS", Path())
    return make


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": 500}, (2, 500)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
        (
            "0::/pod/job",
            {"pod/cpu.max": "50000 100000", "pod/memory.max": 900, "pod/job/memory.high": 700},
            (1, 700),
        ),
        (
            "4:memory:/docker/f00\n2:cpu,cpuacct:/docker/f00\n0::/",
            {
                "cpu/cpu.cfs_quota_us": 300,
                "cpu/cpu.cfs_period_us": 100,
                "memory/memory.limit_in_bytes": 5,
            },
            (3, 5),
        ),
        (
            "4:memory:/\n2:cpu:/",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
            (None, None),
        ),
        ("nonsense", {}, (None, None)),
    ],
)
def test_limits(control_groups, membership, files, limits):
    control_groups(membership, files)
    assert (system.container_processors(), system.container_memory()) == limits


def test_the_defaults_keep_to_them(control_groups, monkeypatch):
    def default(threads=None):
        return choose_budget(None, threads, MemoryUse.now(), [])

    monkeypatch.setattr(system, "processors", lambda: 64)
    monkeypatch.setattr(system, "resident_memory", lambda: 40 << 20)
    assert default().threads == 4
    control_groups("0::/", {"cpu.max": "100000 100000"})
    assert (default().threads, default(threads=3).threads) == (1, 3)
    control_groups("0::/", {"cpu.max": "max 100000", "memory.max": 64 << 20})
    tight = default()
    assert tight.threads * 2 * tight.slab + tight.unwritten <= 24 << 20
    control_groups("0::/", {"memory.max": 1 << 20})
    assert (default().threads, default().slab) == (1, 1 << 18)


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(None, [51]), (errno.ENOTSUP, [51, "fsync"]), (errno.EIO, [51, "lost"])],
)
def test_a_sync_on_macos_empties_the_drives_cache(monkeypatch, failure, expected):
    def control(descriptor, command):
        calls.append(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    with open("file", "wb") as file:
        try:
            system.sync_file(file.fileno())
        except OSError:
            calls.append("lost")
    assert calls == expected


def test_without_proc_memory_that_was_freed_does_not_count(monkeypatch):
    import psutil  # noqa: F401 (It chooses its system as it is imported.)

    monkeypatch.setattr(system, "_STATUS", Path("absent"))
    monkeypatch.setattr(sys, "platform", "darwin")
    with mmap.mmap(-1, 64 << 20) as block:
        block[::4096] = bytes(len(block) // 4096)
        held = system.resident_memory()
    assert 48 << 20 < held - system.resident_memory() < 80 << 20

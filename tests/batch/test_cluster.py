"""Against Dask, with real worker processes."""

import errno
import filecmp
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import streamvit
from bench import samples
from streamvit.engine import cluster
from tests.support import processes
from tests.support.batches import batch, files_in, write_jobs
from tests.support.checkpoints import jax_vit, llava, save, save_shards
from tests.support.servers import free_ports

pytestmark = pytest.mark.slow


def without_costs(report):
    costs = dict.fromkeys(["seconds", "peak_memory"])
    jobs = [job | {"report": job["report"] and job["report"] | costs} for job in report["jobs"]]
    return report | {"seconds": None, "jobs": jobs}


def test_the_same_bytes_and_results_as_on_one_machine():
    save(jax_vit())
    save_shards(llava())
    np.savez("huge.npz", w=np.array([7e4], "f4"))
    jobs = [
        {"source": "in.safetensors", "output": f"out/{n}.pth", "target": "timm"} for n in range(6)
    ]
    jobs += [{"source": each, "output": f"out/{each}/"} for each in ("in", "absent", "huge.npz")]
    write_jobs(jobs, {"dtype": "fp16"})
    here, expected = batch(), files_in("out")
    shutil.rmtree("out")
    result = processes.streamvit("batch", "jobs.toml", "--cluster", "local", "--json")
    assert without_costs(json.loads(result.stdout)) == without_costs(here)
    lines = [line for line in result.stderr.splitlines() if line.startswith(("[", "error: "))]
    assert (result.returncode, len(lines)) == (1, len(jobs)), result.stderr
    assert files_in("out") == expected
    assert batch()["skipped"] == 7


def writer_of(pids):
    """The worker that has a journal, and so is well into a job."""
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            journal = Path(os.path.realpath(descriptor)).with_name("journal")
            if descriptor.resolve().name == "lock" and journal.exists() and journal.stat().st_size:
                return pid
    return None


def test_a_worker_that_is_killed_midway(two_workers):
    samples.write_npz(Path("in.npz"), {"w": (12_000, 12_000)})
    write_jobs([{"source": "in.npz", "output": f"{n}.pth", "threads": 1} for n in range(3)])
    pids = two_workers.run(os.getpid).values()
    command = ["batch", "jobs.toml", "--json", "--cluster", two_workers.scheduler.address]
    with subprocess.Popen([*processes.COMMAND, *command], stdout=subprocess.PIPE) as process:
        victim = None
        while victim is None:
            assert process.poll() is None
            time.sleep(0.002)
            with suppress(OSError, ValueError):
                victim = writer_of(pids)
        os.kill(victim, signal.SIGKILL)
        report = json.loads(process.communicate(timeout=200)[0])
    assert (process.returncode, report["converted"]) == (0, 3)
    assert any(job["report"]["bytes_resumed"] for job in report["jobs"])
    streamvit.convert("in.npz", "alone.pth")
    assert all(filecmp.cmp(f"{n}.pth", "alone.pth", shallow=False) for n in range(3))
    assert not list(Path().glob(".streamvit*"))


@pytest.mark.parametrize(
    ("code", "tries"), [("EIO", 3), ("ESTALE", 3), ("ENOSPC", 1), ("EACCES", 1), ("ENOENT", 1)]
)
def test_only_a_fault_that_may_pass_is_tried_again(two_workers, code, tries):
    log, number = Path("tries").absolute(), getattr(errno, code)

    def break_the_disk():
        def ftruncate(*arguments):
            with log.open("a") as file:
                file.write("x")
            raise OSError(number, os.strerror(number))

        os.ftruncate = ftruncate

    two_workers.run(break_the_disk)
    write_jobs([{"source": str(save(jax_vit())), "output": "out.pth"}])
    [job] = batch("jobs.toml", "--cluster", two_workers.scheduler.address)["jobs"]
    assert os.strerror(number) in job["error"]
    assert len(log.read_text()) == tries


def test_ctrl_c_reaches_the_workers_too():
    samples.write_npz(Path("in.npz"), {"w": (12_000, 12_000)})
    write_jobs([{"source": "in.npz", "output": f"{n}.pth"} for n in range(4)])
    with subprocess.Popen(
        [*processes.COMMAND, "batch", "jobs.toml", "--cluster", "local", "--quiet"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not list(Path().glob(".streamvit*")):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=100)[1] == b"Interrupted.\n"
    assert process.returncode == 130


def test_refusals(monkeypatch):
    write_jobs([{"source": "in", "output": "out"}])
    monkeypatch.setattr(cluster, "_SECONDS_TO_CONNECT", 1)
    for address in (f"tcp://127.0.0.1:{free_ports(1)[0]}", "127.0.0.1"):
        assert "Cannot use the cluster" in batch("jobs.toml", "--cluster", address)
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install '.[cluster]'" in batch("jobs.toml", "--cluster", "local")

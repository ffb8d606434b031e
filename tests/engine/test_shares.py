"""One model over a cluster, and what Dask really does."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from distributed import LocalCluster

import streamvit
from streamvit.engine import cluster, plan
from streamvit.engine.disk import work_folder
from streamvit.engine.disk.journal import DiskJournal
from streamvit.engine.sinks.files import FileSink
from streamvit.io.files import Checksum
from streamvit.jobs.convert import convert
from streamvit.options import parse_options
from tests.support import processes
from tests.support.batches import batch, files_in, write_jobs
from tests.support.checkpoints import filled, llava, refusal, save, save_shards
from tests.support.servers import free_ports

pytestmark = pytest.mark.slow

WEIGHTS = filled(dict.fromkeys("abcdefghijkl", (100, 250)))
SHARDS = {"max_shard_size": 400_000}
ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}


def on(client, source, output, on_progress=lambda progress: None, **options):
    options = parse_options({"cluster": client.scheduler.address, **options})
    return convert(source, output, options, on_progress)


def test_the_bytes_equal_a_local_runs_and_the_progress_covers_the_whole(two_workers):
    source = save_shards(llava(), config={"model_type": "llava"})
    for number, options in enumerate(
        [{"dtype": "bf16"}, {"target": "mindspore", "format": "torch"}]
    ):
        seen, options = [], {"max_shard_size": 9000, **options}
        streamvit.convert(source, f"here/{number}/", **options)
        report = on(two_workers, source, f"there/{number}/", seen.append, **options)
        assert len(report.files) > 2
        assert {each.total for each in seen} == {seen[-1].done}
    assert files_in("there") == files_in("here")

    huge = save(WEIGHTS | {"z": np.array([7e4], "f4")})
    address = two_workers.scheduler.address
    with pytest.raises(streamvit.Error, match="infinite"):
        streamvit.convert(huge, "out/", dtype="fp16", cluster=address, **SHARDS)
    assert not Path("out").exists()


def test_a_lost_worker_costs_only_its_own_shard(two_workers):
    log = Path("taken").absolute()

    def die_once_in_the_second_shard():
        take, plan.UNIT = FileSink.take, 1 << 16

        def taking(sink, slab, memory):
            with log.open("a") as file:
                file.write(slab.tensor.name)
            if slab.tensor.name == "h" and log.read_text().count("h") == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return take(sink, slab, memory)

        FileSink.take = taking

    two_workers.run(die_once_in_the_second_shard)
    streamvit.convert(save(WEIGHTS), "here/", **SHARDS)
    on(two_workers, "in.safetensors", "there/", threads=1, **SHARDS)
    assert files_in("there") == files_in("here")
    assert {log.read_text().count(name) for name in "abcdijkl"} <= {1, 2}  # It has two units.
    assert len({log.read_text().count(name) for name in "abcdijkl"}) == 1


def test_a_rerun_keeps_the_shards_that_are_whole(two_workers):
    def interrupt(progress):
        if progress.done > 800_000:
            raise KeyboardInterrupt

    streamvit.convert(save(WEIGHTS), "here/", **SHARDS)
    with pytest.raises(KeyboardInterrupt):
        on(two_workers, "in.safetensors", "there/", interrupt, **SHARDS)
    assert on(two_workers, "in.safetensors", "there/", **SHARDS).bytes_resumed >= 400_000
    assert files_in("there") == files_in("here")
    assert not list(Path().glob(".streamvit*"))


@pytest.fixture
def _workers_in_this_thread(monkeypatch):
    def run(works, on_progress):
        return ((number, work(lambda progress: None)) for number, work in works.items())

    monkeypatch.setattr(cluster, "connected", lambda address: nullcontext(run))


def broken_off(source, monkeypatch):
    def interrupt(progress):
        if progress.done > 900_000:
            raise KeyboardInterrupt

    monkeypatch.setattr(plan, "UNIT", 100_000)
    with pytest.raises(KeyboardInterrupt):
        convert(source, "out/", parse_options(SHARDS), interrupt)


def test_a_cluster_that_cannot_be_used_costs_no_work(monkeypatch):
    broken_off(save(WEIGHTS), monkeypatch)
    assert "Cannot use the cluster" in refusal("in.safetensors", "out/", cluster="typo", **SHARDS)
    assert streamvit.convert("in.safetensors", "out/", **SHARDS).bytes_resumed >= 800_000


@pytest.mark.usefixtures("_workers_in_this_thread")
def test_a_cluster_verifies_the_checksums_that_a_broken_run_had_not(monkeypatch):
    torch.save({name: torch.from_numpy(each) for name, each in WEIGHTS.items()}, "in.pth")
    whole, first = Path("in.pth").read_bytes(), WEIGHTS["a"].tobytes()[:64]
    Path("in.pth").write_bytes(whole.replace(first, bytes(64)))
    with monkeypatch.context() as patch:
        patch.setattr(Checksum, "verify", lambda *_: None)
        record = DiskJournal.record  # As if the first were still running.
        patch.setattr(
            DiskJournal, "record", lambda it, mark: record(it, replace(mark, checksums=0))
        )
        broken_off("in.pth", monkeypatch)
    with pytest.raises(streamvit.Error) as caught:
        streamvit.convert("in.pth", "out/", cluster="local", **SHARDS)
    assert caught.value.kind == "damaged"


def test_a_lock_that_is_still_held_is_waited_for(two_workers):
    write_jobs([{"source": str(save(WEIGHTS)), "output": "out/"}])
    Path("out").mkdir()
    holding = work_folder.locked(Path("out/.streamvit-00000000"), "out")
    holding.__enter__()
    threading.Timer(6, holding.__exit__, [None] * 3).start()
    assert batch("jobs.toml", "--cluster", two_workers.scheduler.address)["converted"] == 1


def test_an_adaptive_cluster_starts_for_the_work_and_an_empty_one_is_given_up(monkeypatch):
    with LocalCluster(n_workers=0, processes=False, protocol="tcp", **ON_LOOPBACK) as empty:
        with monkeypatch.context() as patch:
            patch.setattr(cluster, "_SECONDS_FOR_A_WORKER", 1)
            assert "no worker" in refusal(save(WEIGHTS), "out/", cluster=empty.scheduler_address)
        empty.adapt(minimum=0, maximum=1, interval="100ms", wait_count=50)
        assert streamvit.convert("in.safetensors", "out/", cluster=empty.scheduler_address).files


def test_a_scheduler_that_dies_is_named():
    [port] = free_ports(1)
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--no-dashboard"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dashboard-address", "127.0.0.1:0"]
    job = [*processes.COMMAND, "run", save(WEIGHTS), "out/", "--cluster", f"127.0.0.1:{port}"]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as scheduler,
        subprocess.Popen(job, stderr=subprocess.PIPE, text=True) as process,
    ):
        while process.poll() is None and not list(Path().glob(".streamvit*/shares")):
            time.sleep(0.05)
        scheduler.kill()
        message = process.communicate(timeout=100)[1]
    assert (process.returncode, "scheduler has died" in message) == (2, True), message
    assert "Traceback" not in message, message

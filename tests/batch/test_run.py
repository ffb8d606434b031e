import os
import random
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pyte
import pytest

import streamvit
from bench import samples
from streamvit.batch import ledger, tasks
from streamvit.batch.run import run_batch
from streamvit.cli import progress, screens
from tests.support import processes
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.checkpoints import (
    assert_same,
    clip,
    filled,
    jax_vit,
    llava,
    read,
    save,
    save_shards,
    timm_vit,
    without,
)

JOB = {"source": "in.safetensors", "output": "out.pth"}


def mixed_jobs():
    """Each with what should explain its failure."""
    np.savez_compressed("jax.npz", **jax_vit())
    np.savez("huge.npz", w=np.array([7e4], "f4"))
    samples.write_npz(Path("large.npz"), {"w": (80_000_000,)})
    Path("page.pth").write_text("<html>")
    save(without(timm_vit(), "blocks.0.attn.proj"), "holed.safetensors")
    save(clip(), "clip.safetensors")
    save_shards(llava(), "llava")
    good = [
        {"source": "jax.npz", "output": ".pth", "target": "mmseg"},
        {"source": "jax.npz", "output": "/", "only": "head*", "format": "orbax"},
        {"source": "llava", "output": ".ckpt", "target": "mindspore", "dtype": "bf16"},
        {"source": "llava", "output": "/", "max_shard_size": 20_000},
        {"source": "clip.safetensors", "output": ".npz", "target": "timm", "image_size": 24},
    ]
    bad = {
        "No such file": {"source": "absent.pth", "output": ".pth"},
        "web page": {"source": "page.pth", "output": ".pth"},
        "blocks.0.attn.proj": {"source": "holed.safetensors", "output": ".pth", "target": "mmseg"},
        "infinite": {"source": "huge.npz", "output": ".pth", "dtype": "fp16"},
    }
    kinds = [*((job, None) for job in good * 4), *((job, cause) for cause, job in bad.items())]
    chosen = random.Random(0).choices(kinds, k=199)
    chosen.insert(100, ({"source": "large.npz", "output": ".pth", "threads": 1}, None))
    return [
        (job | {"output": f"out/{n}{job['output']}"}, cause)
        for n, (job, cause) in enumerate(chosen)
    ]


def kill_once(condition):
    with subprocess.Popen(
        [*processes.COMMAND, "batch", "jobs.toml", "--quiet"], stderr=subprocess.DEVNULL
    ) as process:
        while not condition():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()


@pytest.mark.slow
def test_200_mixed_jobs_killed_and_rerun():
    jobs = mixed_jobs()
    write_jobs([job for job, _ in jobs])
    kill_once(lambda: len(list(Path("out").glob("[0-9]*"))) > 30)
    kill_once(lambda: any(each.stat().st_size > 150 for each in Path("out").glob(".*/journal")))
    report = batch()
    assert min(report["skipped"], report["converted"]) > 60
    assert report["jobs"][100]["report"]["bytes_resumed"] > 100e6
    for (job, cause), outcome in zip(jobs, report["jobs"], strict=True):
        if cause:
            assert cause in outcome["error"]
        else:
            assert outcome["error"] is None
            streamvit.convert(**job | {"output": job["output"].replace("out/", "alone/")})
    assert files_in("out") == files_in("alone")
    assert batch()["converted"] == 0


def test_mistakes_show_before_anything_is_written():
    save(timm_vit())
    write_jobs([JOB, {"source": "absent", "output": "bad.pth"}])
    result = processes.streamvit("batch", "jobs.toml")
    assert result.returncode == 1
    first, second = result.stderr.splitlines()
    assert first.startswith("error: bad.pth: Cannot read")
    assert second == "[1/1] Wrote out.pth"
    assert re.search(r"out.pth +converted +32 +0 +0 +[\d.]+ KiB", result.stdout)
    assert re.search(r"Failed +bad.pth: Cannot read.*\nJobs +1 converted, 1 failed", result.stdout)


@pytest.mark.parametrize("output", ["out.pth", "out/"])
def test_a_rerun_does_only_what_has_changed(output):
    def rerun(**options):
        return statuses(batch(write_jobs([JOB | {"output": output} | options])))[output]

    save(timm_vit())
    assert [rerun(), rerun(), rerun(threads=1, overwrite=True)] == ["converted", *["skipped"] * 2]
    assert [rerun(dtype="fp16"), rerun(dtype="fp16"), rerun()] == [
        "converted",
        "skipped",
        "converted",
    ]
    save(llava())
    assert rerun() == "converted"
    assert_same(read(output), llava())
    [*_, written] = sorted(filter(Path.is_file, [Path(output), *Path(output).glob("*")]))
    written.unlink()
    assert rerun() == "converted"
    written.write_text("mine")
    assert (rerun(), written.read_text()) == ("failed", "mine")
    assert rerun(overwrite=True) == "converted"


def test_a_kill_between_publishing_and_recording(monkeypatch):
    save(timm_vit())
    write_jobs([JOB, JOB | {"output": "other.pth"}])
    with monkeypatch.context() as patch:
        patch.setattr(ledger.Recorder, "finish", lambda *_: pytest.fail("killed"))
        with pytest.raises(pytest.fail.Exception):
            batch()
    streamvit.convert("in.safetensors", "other.pth", dtype="fp16")
    ours, theirs = batch()["jobs"]
    assert ours["report"]["bytes_resumed"] == ours["report"]["bytes_written"]
    assert "overwrite = true" in theirs["error"]
    assert read("other.pth")["cls_token"].dtype == "float16"
    write_jobs([JOB | {"output": "./out.pth"}, JOB | {"output": "other.pth"}])
    assert list(statuses(batch("jobs.toml", "--dry-run")).values()) == ["planned", "failed"]


def test_a_ledger_of_version_1_with_a_torn_line():
    save(timm_vit())
    Path("out.pth").write_text("older")
    os.utime("out.pth", ns=(7, 7))
    Path("jobs.toml.ledger").write_text(
        '{"version": 1, "output": "out.pth", "started": true}\n'
        '{"version": 1, "output": "out.pth", "plan": "00", "files": {"out.pth": "5 7"}}\n'
        '{"version": 1, "outp'
    )
    write_jobs([JOB])
    assert [batch()["converted"], batch()["skipped"]] == [1, 1]
    Path("jobs.toml.ledger").write_text('{"version": 3}')
    assert "later streamvit" in batch()


def test_one_run_of_a_batch_at_a_time():
    write_jobs([JOB])
    with ledger.recording(Path("jobs.toml.ledger")):
        assert "Another run" in batch()


def test_a_bug_in_one_job_does_not_stop_the_others(monkeypatch):
    prepare = tasks.prepare
    monkeypatch.setattr(tasks, "prepare", lambda *job: 1 / 0 if job[2].dtype else prepare(*job))
    save(timm_vit())
    report = batch(write_jobs([JOB | {"output": "bad.pth", "dtype": "fp16"}, JOB]))
    assert statuses(report) == {"bad.pth": "failed", "out.pth": "converted"}


@pytest.mark.slow
def test_one_ceiling_holds_for_all():
    shapes = samples.jax_vit_shapes(samples.Stack(1, 512, 16_000, 8))
    samples.write_npz(Path("in.npz"), shapes)
    job = {"source": "in.npz", "target": "timm", "max-memory": "1GiB"}
    kinds = [{"dtype": "fp16"}, {}, {"threads": 8}] * 4
    write_jobs([job | kind | {"output": f"{n}.pth"} for n, kind in enumerate(kinds)])
    assert processes.peak_of("batch", "jobs.toml", "--max-memory", "80MiB") <= 80


def test_the_manual_has_every_field():
    manual = (Path(__file__).parents[2] / "docs/batch.md").read_text()
    report = batch(write_jobs([JOB]))
    assert [field for field in [*report, *report["jobs"][0]] if f"`{field}`" not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--cluster", "local"]], ids=["here", "cluster"])
def test_the_display_on_a_terminal(options):
    save(filled({"w": (2000, 2000)}))
    long = "a/" * 30 + "[red]\x1b[2J.pth"
    write_jobs([JOB, JOB | {"output": long}, {"source": "absent", "output": "bad.pth"}])
    status, sent = processes.on_a_terminal("batch", "jobs.toml", *options)
    assert (status, b"\x1b[2J" in sent) == (1, False)

    screen = pyte.Screen(80, 24)
    stream, frames = pyte.ByteStream(screen), []
    for piece in re.split(rb"(?=\r\x1b\[2K)", sent):  # Each frame starts by erasing the last.
        stream.feed(piece)
        frames.append("\n".join(line.rstrip() for line in screen.display).strip())
    whole = r"[━╸╺ ]+ [\d.]+ \w+ of 30.5 MiB, .*/s, .* left\nConverting: \d of 2 jobs\n(.*\n)?"
    for label in (r"out\.pth", r"\.\.\..*/\[red\]\\x1b\[2J\.pth"):
        assert any(re.search(rf"{whole}{label} +[━╸╺ ]+ .* of 15.3 MiB", each) for each in frames)
    assert frames[-1].startswith("error: bad.pth: Cannot read")
    assert "━" not in frames[-1]
    assert re.search(r"Jobs +2 converted, 1 failed", frames[-1])


def test_a_log_has_a_line_for_each_bar_now_and_then(monkeypatch, capsys):
    monkeypatch.setattr(screens, "_SECONDS_BETWEEN_LINES", 0)
    save(filled({"w": (500, 500)}))
    with screens.screen(quiet=False) as screen:
        display = progress.BatchDisplay(screen)
        run_batch(Path(write_jobs([JOB])), display, address=None, max_memory=None, dry_run=False)
    assert re.match(
        r"100% Planning: 1 of 1 jobs\n"
        r"100% 976.6 KiB of 976.6 KiB, .*/s, 0:00:00 left, Converting: 0 of 1 jobs\n"
        r"100% 976.6 KiB of 976.6 KiB, out.pth\n\[1/1\] Wrote out.pth\n",
        capsys.readouterr().err,
    )

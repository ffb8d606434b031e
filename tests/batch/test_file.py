import os
from itertools import product
from pathlib import Path

import pytest

import streamvit
from streamvit.options import OPTIONS
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.checkpoints import jax_vit, llava, read, save, save_shards, snapshot, timm_vit


def test_defaults_globs_and_paths_from_the_files_folder():
    for name in ("B_16", "L[2].v1"):
        save(jax_vit(), f"zoo/jax/{name}.safetensors")
    save_shards(llava(), "zoo/llava-1.5")
    Path("zoo/mine.toml").write_text('extends = "mmseg"')
    tables = [
        {"source": "llava*/", "output": "out/{stem}/", "target": "mindspore", "dtype": "bf16"},
        {"source": "jax/*.safetensors", "output": "out/{stem}.pth", "image_size": [8, 12]},
        {"source": "jax/L[2].v1.safetensors", "output": "one.npz", "drop": ["head*", "pre_*"]},
    ]
    defaults = {"dtype": "float16", "recipe": "mine.toml", "target": "mine", "max-memory": "64GB"}
    report = batch(write_jobs(tables, defaults, "zoo/jobs.toml"))
    outputs = ["out/llava-1.5/", "out/B_16.pth", "out/L[2].v1.pth", "one.npz"]
    assert statuses(report) == dict.fromkeys(outputs, "converted")

    options = {"target": "mmseg", "dtype": "float16", "image_size": "8x12"}
    for name in ("B_16", "L[2].v1"):
        streamvit.convert(f"zoo/jax/{name}.safetensors", f"alone/{name}.pth", **options)
    streamvit.convert("zoo/llava-1.5", "alone/llava-1.5/", target="mindspore", dtype="bf16")
    assert files_in("zoo/out") == files_in("alone")


@pytest.mark.parametrize(
    ("source", "output"),
    [("m/*", "m/{stem}.pth"), ("**/*.safetensors", "out/{stem}/"), ("m/*", "m/{stem}2.npz")],
)
def test_a_glob_passes_over_the_batchs_own_outputs(source, output):
    save(timm_vit(), "m/a.safetensors")
    write_jobs([{"source": source, "output": output}])
    for status in ("converted", "skipped", "skipped"):
        assert statuses(batch()) == {output.format(stem="a"): status}


@pytest.mark.parametrize(("name", "failing"), [("model.safetensors", 0), ("model.pth", 1)])
def test_no_job_changes_what_another_reads(name, failing):
    streamvit.convert(save(llava(), "a.safetensors"), f"b/{name}")
    save(timm_vit(), "a.safetensors")
    writer = {"source": "a.safetensors", "output": "b/model.safetensors", "overwrite": True}
    report = batch(write_jobs([writer, {"source": "b", "output": "b.pth"}]))
    assert (report["failed"], report["jobs"][failing]["status"]) == (1, "failed")
    assert read(f"b/{name}").keys() == llava().keys()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"taget": "timm"}, "Did you mean target?"),
        ({"overwrite": "false"}, "true or false"),
        ({"dtype": 16}, "a text"),
        ({"image-size": 8, "image_size": 8}, "twice"),
        ({"quiet": True}, "command line"),
        ({"output": ""}, "no output"),
        ({"source": "zoo/*.pth"}, "Nothing matches"),
        ({"source": "*.safetensors"}, "{stem}"),
        ({"source": "good.pth"}, "second batch file"),
        ({"source": "a\0b"}, "cannot be"),
        ({"output": "good.pth/inside.pth"}, "writes good.pth too"),
        ({"target": "mindspor"}, "Did you mean mindspore?"),
        ({"max-memory": "1MiB"}, "lowest ceiling"),
        ({"like": "b.safetensors"}, "would lack"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_a_mistake_costs_only_its_own_job(change, cause):
    save(timm_vit(), "a.safetensors")
    save(llava(), "b.safetensors")
    good = {"source": "a.safetensors", "output": "good.pth"}
    bad, good = batch(write_jobs([good | {"output": "bad.pth"} | change, good]))["jobs"]
    assert (bad["status"], good["status"]) == ("failed", "converted")
    assert cause in bad["error"]
    assert read("good.pth").keys() == timm_vit().keys()


def test_two_jobs_for_one_output_both_fail():
    source = str(save(timm_vit()))
    tables = [{"source": source, "output": each} for each in ("out.pth", "./out.pth")]
    assert batch(write_jobs(tables))["failed"] == 2
    assert not os.path.exists("out.pth")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no jobs"),
        ('[job]\nsource = "a"', "double brackets"),
        ('[[jobs]]\nsource = "a"', "'jobs' has no place"),
        ('[defaults]\ndtyp = "fp16"\n[[job]]', "Did you mean dtype?"),
        ('[[job]]\nsource = "a', "not TOML"),
        ("#" * 5000, "4096 characters"),
        ("\n" * 5_000_000, "past a limit"),
    ],
    ids=range(7),
)
def test_a_mistake_outside_the_jobs_stops_all(text, cause):
    Path("jobs.toml").write_text(text)
    assert cause in batch()
    assert os.listdir() == ["jobs.toml"]


def test_a_dry_run_plans_all_and_writes_nothing():
    write_jobs([{"source": str(save(timm_vit())), "output": "new/out.pth"}])
    before = snapshot()
    [job] = batch("jobs.toml", "--dry-run")["jobs"]
    assert (job["status"], len(job["report"]["plan"]["outputs"])) == ("planned", len(timm_vit()))
    assert snapshot() == before


VALUES = ["", "x", "*", "8", "a=b", "auto:2", -1, 0, 3, 2.5, True, [], [2], ["x"], [[1]]]
TAKEN = [("threads", "8"), ("threads", 3), ("heads", 3), ("only", "*"), ("overwrite", True)]


@pytest.mark.slow
def test_any_value_of_any_key_is_taken_or_explained():
    job = {"source": str(save(timm_vit(1))), "target": "timm"}
    cases = list(product(["source", "output", *OPTIONS], VALUES))
    tables = [job | {"output": f"{n}.pth", key: value} for n, (key, value) in enumerate(cases)]
    outcomes = batch(write_jobs(tables), "--dry-run")["jobs"]
    assert [each["error"] for each in outcomes if "bug" in str(each["error"])] == []
    planned = {f"{n}.pth" for n, case in enumerate(cases) if case in TAKEN}
    assert planned <= {each["output"] for each in outcomes if each["status"] == "planned"}
    assert sum(each["status"] == "failed" for each in outcomes) > len(cases) / 2

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from bench import samples
from streamvit import __version__
from tests.support.checkpoints import (
    assert_same,
    clip,
    jax_vit,
    llava,
    read,
    save,
    save_shards,
    timm_vit,
    under,
    without,
)
from tests.support.processes import COMMAND, on_a_terminal, streamvit

pytestmark = pytest.mark.slow

HOSTILE = "[red]x[/bold]\x1b[2J\nforged é"


def test_the_summary_and_the_log():
    source = save_shards(without(llava(), "lm_head"))
    result = streamvit(
        "run", source, "out.ckpt", "--target", "MindSpore", "--accept", "missing-head"
    )
    assert result.returncode == 0
    assert "79 in, 68 out: 61 renamed, 6 fused, 1 generated, 0 dropped" in result.stdout
    assert re.search(r"Generated +language_model.lm_head.weight", result.stdout)
    assert re.search(r"KiB in [\d.]+ s, peak memory [\d.]+ MiB", result.stdout)
    tied, progress = result.stderr.splitlines()
    assert re.fullmatch(r"warning: The source has no head.*", tied)
    assert re.fullmatch(r"100% .* of .*/s, 0:00:00 left, memory .* MiB, \S+", progress)


def test_json_has_these_fields():
    result = streamvit("run", save(jax_vit()), "out.pth", "--target", "mmseg", "--json", "--quiet")
    report = json.loads(result.stdout)
    assert result.stderr.splitlines() == [f"warning: {each}" for each in report.pop("warnings")]
    assert report.pop("seconds") > 0
    assert 20 << 20 < report.pop("peak_memory") < 100 << 20
    assert "patch_bias=True" in report.pop("notes")[0]
    assert report == {
        "source": "in.safetensors",
        "source_format": "safetensors",
        "source_dialect": "jax",
        "model": "vit",
        "output": "out.pth",
        "format": "torch",
        "target": "mmseg",
        "files": ["out.pth"],
        "tensors_read": 42,
        "tensors_written": 30,
        "unchanged": 0,
        "renamed": 26,
        "fused": 4,
        "split": 0,
        "merged": 0,
        "cast": 0,
        "generated": {},
        "changed": {},
        "dropped": dict.fromkeys(
            ["head/bias", "head/kernel", "pre_logits/bias", "pre_logits/kernel"],
            "mmseg has no place for it",
        ),
        "kept_unmapped": [],
        "side_files": {},
        "omitted": {},
        "bytes_written": Path("out.pth").stat().st_size,
        "bytes_resumed": 0,
        "like": None,
        "plan": None,
    }


def test_quiet_and_version():
    result = streamvit("run", save(llava()), "out.ckpt", "--quiet")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert streamvit("--version").stdout == f"streamvit {__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent out.ckpt", "No such file"),
        ("in .ckpt", "cannot be '.ckpt'"),
        ("in -", "cannot be '-'"),
        ("in out.onnx", "--format"),
        ("in out.ckpt --target mindspor", "Did you mean mindspore?"),
        ("in out.ckpt --dtype int8", "bfloat16"),
        ("in out.ckpt --max-memory lots", "96MiB"),
        ("in out.ckpt --threads 0", "from 1 to"),
        ("in out.ckpt --max-shard-size 1GB", "out/ with --format mindspore"),
    ],
)
def test_bad_input_gets_one_message(arguments, cause):
    save_shards(llava())
    result = streamvit("run", *arguments.split(), "--json")
    [message] = result.stderr.splitlines()
    assert (result.returncode, json.loads(result.stdout)["error"]["message"]) == (2, message[7:])
    assert cause in message


@pytest.mark.parametrize(
    ("redirection", "status"),
    [("2>&-", 0), (">&-", 0), ("2>/dev/full", 0), ("2>&1 | true", 0), (">/dev/full", 2)],
)
def test_a_broken_stream_does_not_cost_the_output(redirection, status):
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "-"]
    command = [*shell, *COMMAND, "run", save(llava()), "out.ckpt"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert_same(read("out.ckpt"), llava())


@pytest.mark.parametrize("command", ["run", "verify", "diff"])
def test_a_crash_exits_2_and_never_as_a_difference(command):
    crashing = "from streamvit.engine import loop; loop.Workers = None"
    script = f"{crashing}; from streamvit.cli import main; main()"
    other = "new.safetensors" if command == "run" else save(llava(), "out.safetensors")
    arguments = [sys.executable, "-c", script, command, save(llava()), other]
    result = subprocess.run(arguments, capture_output=True, text=True)
    [message] = result.stderr.splitlines()
    assert (result.returncode, "This is a bug" in message) == (2, True)


def test_a_write_that_the_system_refuses():
    result = streamvit("run", save(llava()), "out.ckpt", limits="-f 8")
    assert result.returncode == 2
    assert "File too large" in result.stderr
    assert os.listdir() == ["in.safetensors"]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text_in_a_log(encoding):
    source = save(llava() | {HOSTILE: np.ones(1)})
    options = ["--target", "hf", "--unmapped", "keep"]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    result = streamvit("run", source, "out.ckpt", *options, env=environment)
    assert result.returncode == 0
    for printed in (result.stdout, result.stderr):
        assert r"[red]x[/bold]\x1b[2J\nforged" in printed


def test_the_bar_on_a_terminal():
    source = save(llava() | {HOSTILE: np.ones(1)})
    status, shown = on_a_terminal("run", source, "out.ckpt", "--target", "hf", "--unmapped", "keep")
    assert status == 0
    assert b"\x1b[2J" not in shown
    lines = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode()))
    assert max(map(len, lines)) <= 80
    assert any(re.match(r"━+ .* of .*/s, 0:00:00 left, memory .* MiB", line) for line in lines)
    assert any(line.startswith(r"[red]x[/bold]\x1b[2J") for line in lines)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
)
def test_a_signal_leaves_the_older_output(signal_number):
    samples.write_npz(Path("in.npz"), {"x": (100_000_000,)})
    Path("out.ckpt").write_text("older")
    arguments = ["run", "in.npz", "out.ckpt", "--dtype", "fp16", "--threads", "1", "--overwrite"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore SIGINT, and nohup's SIGHUP.
        preexec_fn=lambda: [
            signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)
        ],
    ) as process:
        while process.poll() is None and not list(Path().glob(".streamvit-*/new/out.ckpt")):
            time.sleep(0.001)
        process.send_signal(signal_number)
        printed = process.stderr.read()
    assert Path("out.ckpt").read_text() == "older"
    if signal_number == signal.SIGKILL:
        assert streamvit(*arguments).returncode == 0
    else:
        assert (process.returncode, printed) == (130, "Interrupted.\n")
    assert sorted(os.listdir()) == ["in.npz", "out.ckpt"]


def test_a_conversion_imports_no_framework():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "run", save(llava()), "out.pth"]
    result = subprocess.run(
        [*command, "--dtype", "bf16"], capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {"numpy", "torch", "mindspore", "ml_dtypes"} == {"numpy"}


@pytest.mark.parametrize("arguments", ["--help", "inspect in.safetensors", "inspect in.pth"])
def test_quick_commands_import_nothing_heavy(arguments):
    assert streamvit("run", save(llava()), "in.pth").returncode == 0
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    heavy = {"rich", "tensorstore", "torch", "fsspec", "distributed"}
    assert {name.partition(".")[0] for name in imported} & {"typer", *heavy} == {"typer"}


def test_the_options_for_models_reach_the_conversion():
    weights = under("teacher.", timm_vit(4)) | {"centre": np.ones(2)}
    options = ["--target", "MMSEG", "--source", "timm", "--only", "teacher.*", "--drop", "*head.*"]
    options += ["--rename", "teacher.=", "--heads", 3, "--grid", "2x8", "--image-size", "8x12"]
    options += ["--resize", "bilinear", "--set", "prefix=backbone.", "--pipeline", "1,3", "--json"]
    result = streamvit("run", save(weights), "out/", *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["changed"] == {
        "backbone.pos_embed": "resized from 2x8 patches to 2x3, by bilinear"
    }
    assert sorted(report["dropped"]) == ["centre", "teacher.head.bias", "teacher.head.weight"]
    assert "num_heads=3" in " ".join(report["notes"])
    assert len(report["files"]) == 4


def test_the_summary_names_what_changed():
    options = ["--target", "timesformer", "--frames", 2, "--inflate", "zeros", "--image-size", 8]
    result = streamvit("run", save(clip()), "out.pth", *options)
    assert "Changed    visual.pos_embed (resized from 4x4 patches to 2x2" in result.stdout
    assert "Generated  visual.temporal_embed" in result.stdout


def test_targets_lists_the_registries():
    Path("mine.toml").write_text('extends = "mmseg"')
    listed = json.loads(streamvit("targets", "--json", "--recipe", "mine.toml").stdout)
    dialects = {each["name"]: each for each in listed["dialects"]}
    tables = Path(__file__).parents[2] / "streamvit/dialects/tables"
    assert dialects.keys() == {"mine", *(path.stem for path in tables.iterdir())}
    assert not dialects["llava-original"]["writable"]
    assert dialects["aitemplate"]["settings"][0]["choices"] == ["cuda", "rocm"]
    assert {"name": "mindspore", "suffixes": [".ckpt"], "writable": True} in listed["formats"]
    shown = streamvit("targets").stdout
    assert all(word in shown for word in ["big-vision", "--set backend=cuda|rocm", "orbax"])

"""What a job can rely on: warnings, --strict, and the kind of a refusal."""

import json
import os
from pathlib import Path

import pytest
import torch

import streamvit
from tests.support import processes
from tests.support.batches import batch, write_jobs
from tests.support.checkpoints import jax_vit, save, timm_vit
from tests.support.servers import free_ports

pytestmark = pytest.mark.slow

GUESSING = ["--target", "hf", "--heads", 3]


@pytest.mark.parametrize("command", ["run", "verify"])
def test_warnings_reach_stderr_and_the_report_even_when_quiet(command):
    streamvit.convert(save(timm_vit()), "out/", target="hf", heads=3)
    options = [*GUESSING, "--quiet", "--json", *["--overwrite"] * (command == "run")]
    result = processes.streamvit(command, "in.safetensors", "out/", *options)
    warnings = json.loads(result.stdout)["warnings"]
    assert (result.returncode, len(warnings)) == (0, 2)
    assert result.stderr.splitlines() == [f"warning: {each}" for each in warnings]


def test_a_batch_warns_of_one_job_and_stops_a_strict_one():
    job = {"source": str(save(timm_vit())), "target": "hf", "heads": 3}
    write_jobs([job | {"output": "a/"}, job | {"output": "b/", "strict": True}])
    assert (
        "warning: a/: The source does not"
        in processes.streamvit("batch", "jobs.toml", "--quiet").stderr
    )
    assert [(each["status"], each["kind"]) for each in batch()["jobs"]] == [
        ("skipped", None),
        ("failed", "warning"),
    ]


def test_the_python_functions_warn_too(caplog):
    source = save(jax_vit())
    [*_] = streamvit.stream(source, target="timm")
    assert "activation is gelu_tanh" in caplog.text
    with pytest.raises(streamvit.Error, match="gelu_tanh") as caught:
        streamvit.stream(source, target="timm", strict=True)
    assert caught.value.kind == "warning"
    [_, warning] = streamvit.load_into(
        torch.nn.Module(), source, target="timm", strict=False
    ).warnings
    assert "activation is gelu_tanh" in warning


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ("run in.safetensors out.pth --dtype int3", "usage"),
        ("run in.safetensors out.pth --no-such-option", "usage"),
        ("inspect", "usage"),
        ("batch cut.safetensors", "usage"),
        ("run absent.pth out.pth", "not-found"),
        ("diff in.safetensors absent.pth", "not-found"),
        ("run in.safetensors out.pth --config absent/", "not-found"),
        ("run in.safetensors cut.safetensors", "exists"),
        ("run in.safetensors out.pth --target open-clip", "unsupported"),
        ("run cut.safetensors out.pth", "damaged"),
        ("run in.safetensors out.pth --max-memory 1MiB", "memory"),
        ("run in.safetensors out.pth", "disk"),
        ("run in.safetensors out/ --target hf --heads 3 --strict", "warning"),
        ("inspect http://127.0.0.1:{port}/a.pth", "network"),
    ],
)
def test_a_refusal_prints_its_kind_and_writes_nothing(arguments, kind):
    Path("cut.safetensors").write_bytes(save(timm_vit()).read_bytes()[:-1])
    arguments = arguments.format(port=free_ports(1)[0]).split()
    result = processes.streamvit(*arguments, "--json", limits="-f 8" if kind == "disk" else None)
    [error] = json.loads(result.stdout).values()
    assert (result.returncode, error["kind"]) == (2, kind)
    assert error["message"] in result.stderr
    assert sorted(os.listdir()) == ["cut.safetensors", "in.safetensors"]

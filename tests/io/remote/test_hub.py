import os
from pathlib import Path

import pytest
import torch

import streamvit
from tests.support import processes
from tests.support.checkpoints import assert_same, filled, llava, read, save, save_shards
from tests.support.formats import FILE_SAVERS, SAVERS, saved
from tests.support.hub import serving_hub

pytestmark = pytest.mark.slow

TOKEN = "hf_secretsecret"


@pytest.fixture
def hub(monkeypatch):
    with serving_hub(monkeypatch, main="first") as server:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.mark.parametrize("saver", [name for name in SAVERS if name not in FILE_SAVERS])
def test_checkpoints_that_are_folders(hub, saver):
    weights = filled({"a": (700, 600), "b": (3,), "c": (40, 50)})
    Path("first").mkdir()
    saved(saver, weights, "first/run")
    streamvit.convert("hf://org/model/run", "out.pth")
    assert_same(read("out.pth"), weights)
    assert hub.sent_twice() == []


def test_a_branch_that_moves_during_the_run(hub):
    save_shards(llava(), "first")
    save_shards({name: -value for name, value in llava().items()}, "second")
    hub.fault = lambda request: hub.commits.update(main="second") if hub.requests[1:] else None
    streamvit.convert("hf://org/model", "out.pth")
    assert_same(read("out.pth"), llava())
    assert all(
        headers.get("authorization", headers.get("Authorization")) == f"Bearer {TOKEN}"
        for *_, headers in hub.requests
    )


@pytest.mark.parametrize("revision", ["refs/pr/7", "refs%2Fpr%2F7"])
def test_a_revision_and_a_path(hub, revision):
    hub.commits["refs/pr/7"] = "second"
    save(llava(), "second/a/b c.safetensors")
    assert_same(read(f"hf://org/model@{revision}/a/b c.safetensors"), llava())
    assert_same(read(f"hf://org/model@{revision}/a/"), llava())


def test_a_busy_hub(hub):
    save_shards(llava(), "first")
    hub.fault = lambda request: 503 if len(hub.requests) in (1, 2, 5) else None
    assert_same(read("hf://org/model"), llava())


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://org/other", "HF_TOKEN"),
        ("hf://org/model@v9", "no such revision"),
        ("hf://org/model/a/b.pth", "no such file"),
        ("hf://org/model/gated.safetensors", "403 Forbidden"),
    ],
)
def test_refusals(hub, address, cause):
    save(llava(), "first/gated.safetensors")
    hub.fault = lambda request: 403 if "/resolve/" in request.path else None
    result = processes.streamvit("run", address, "out.pth")
    [message] = result.stderr.splitlines()
    assert (result.returncode, cause in message, TOKEN in message) == (2, True, False)


@pytest.mark.network
def test_a_real_vit_in_bounded_memory_and_with_no_copy_on_disk(monkeypatch):
    from transformers import ViTForImageClassification

    name = "google/vit-base-patch16-224"
    with monkeypatch.context() as patch:
        for variable in ("HF_HOME", "TMPDIR"):
            patch.setenv(variable, os.getcwd())
        assert processes.peak_mebibytes(f"hf://{name}", "out.pth", "--target", "timm") <= 160
    assert [each.name for each in Path().rglob("*") if each.stat().st_size > 1e5] == ["out.pth"]

    expected = ViTForImageClassification.from_pretrained(name).eval()
    loaded = ViTForImageClassification(expected.config).eval()
    streamvit.load_into(loaded, "out.pth", target="hf", heads=12)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=0, rtol=0)

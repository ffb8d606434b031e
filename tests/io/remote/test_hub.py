import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import streamvit
from streamvit.engine import budget, plan
from streamvit.io.remote import client
from streamvit.io.remote.addresses import parse_address
from tests.support import processes
from tests.support.checkpoints import assert_same, filled, llava, read, refusal, save, save_shards
from tests.support.formats import FILE_SAVERS, SAVERS, saved
from tests.support.hub import GATED, serving_hub

pytestmark = pytest.mark.slow

TOKEN = "hf_secretsecret"
WEIGHTS = filled({"a": (3000, 1000), "b": (7,)})


@pytest.fixture
def hub(monkeypatch, _short_pauses):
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
    assert all(headers["Authorization"] == f"Bearer {TOKEN}" for *_, headers in hub.requests)
    assert TOKEN not in str(hub.storage.requests)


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


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("hf://models/org/model/a", "hf://org/model/a"),
        (
            "hf://datasets/org/model@refs/convert/x/a",
            "hf://datasets/org/model@refs%2Fconvert%2Fx/a",
        ),
        ("hf://spaces/org/model@v1/a@b", "hf://spaces/org/model@v1/a@b"),
        ("hf://buckets/org/model/a", "hf://buckets/org/model/a"),
        ("HF://org/model//a/", "hf://org/model/a"),
        ("hf://gpt2/", "hf://gpt2"),
        ("hf://gpt2@main/a", "hf://gpt2@main/a"),
        ("hf://datasets/squad@main/a", "hf://datasets/squad@main/a"),
        ("hf://owner/model/a", "hf://owner/model/a"),
    ],
)
def test_addresses(address, shown):
    path = parse_address(address)
    assert str(path) == str(parse_address(shown)) == shown
    assert path.key.parts == (("a@b",) if "a@b" in shown else ("a",) * shown.endswith("/a"))


@pytest.mark.parametrize("address", ["org/model@", "buckets/org/model@v1", "org/a b", "buckets/a"])
def test_addresses_that_are_not_valid(address):
    assert "not a valid address" in refusal(f"hf://{address}")


@pytest.mark.parametrize(
    "repository",
    [
        "models/org/model",
        "datasets/org/model@refs/convert/x",
        "spaces/org/model",
        "buckets/org/model",
    ],
)
def test_every_type_of_repository_with_a_listing_of_several_pages(hub, repository):
    hub.commits["refs/convert/x"], hub.page_size = "first", 1
    Path("first").mkdir()
    save_shards(llava(), "first/run")
    streamvit.convert(f"hf://{repository}/run", "out.pth")
    assert_same(read("out.pth"), llava())
    assert any("cursor=2" in path for _, path, _ in hub.requests)


def test_a_bucket_that_changes_midway(hub):
    path = save(WEIGHTS, "first/model.safetensors")
    hub.storage.fault = lambda request: os.utime(path) if request.part.start > 5e6 else None
    assert "changed while" in refusal("hf://buckets/org/model")
    assert not list(Path().glob("*out*"))


def test_a_file_is_resolved_once_and_once_more_for_each_expiry(hub):
    save(WEIGHTS, "first/model.safetensors")
    tensor = streamvit.open("hf://org/model")["a"]
    for resolves in (1, 2, 3):
        assert np.array_equal(tensor.numpy(), WEIGHTS["a"])
        assert len(hub.resolved) == resolves
        hub.expire_signatures()
    assert not any("Range" in headers for *_, headers in hub.requests)
    assert b"Signature" not in pickle.dumps(tensor)


def test_a_signature_that_expires_by_the_clock(hub):
    save(WEIGHTS, "first/model.safetensors")
    hub.storage.lifetime = 0.3
    tensor = streamvit.open("hf://org/model")["a"]
    hub.storage.lifetime = 3600
    time.sleep(0.3)
    assert np.array_equal(tensor.numpy(), WEIGHTS["a"])
    assert hub.storage.refusals


def test_the_hubs_web_address_is_resolved_without_a_range_too(hub):
    save(WEIGHTS, "first/model.safetensors")
    assert_same(read(f"{hub.url}/org/model/resolve/main/model.safetensors"), WEIGHTS)
    assert (len(hub.resolved), hub.storage.refusals) == (2, 0)  # For its size, and for its bytes.


@pytest.mark.parametrize("address", ["hf://org/model", "URL/org/model/resolve/main"])
def test_a_file_above_50_gb_is_never_asked_for_whole(hub, address):
    size, last = 60 * 10**9, WEIGHTS["b"]
    header = {
        "hole": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "b": {"dtype": "F32", "shape": [7], "data_offsets": [size, size + last.nbytes]},
    }
    text = json.dumps(header).encode()
    with save({}, "first/model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(size, os.SEEK_CUR)
        file.write(last.tobytes())
    hub.storage.fault = lambda request: None if request.part else 400
    source = f"{address.replace('URL', hub.url)}/model.safetensors"
    assert_same(read(source, only="b"), {"b": last})


@pytest.mark.parametrize("is_renewed", [True, False])
def test_a_token_that_expires_midway(hub, monkeypatch, is_renewed):
    monkeypatch.setattr(plan, "UNIT", 1 << 20)
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 1 << 19)
    save(WEIGHTS, "first/model.safetensors")

    def expire(request):
        if request.part.start > 9e6 and hub.approved is None:
            hub.approved = {"hf_new"}
            hub.expire_signatures()

    def renew(request):
        if is_renewed and hub.approved:
            os.environ["HF_TOKEN"] = "hf_new"

    hub.storage.fault, hub.fault = expire, renew
    if not is_renewed:
        with pytest.raises(streamvit.Error, match="403"):
            streamvit.convert("hf://org/model", "out.pth")
        monkeypatch.setenv("HF_TOKEN", "hf_new")
    assert bool(streamvit.convert("hf://org/model", "out.pth").bytes_resumed) != is_renewed
    assert_same(read("out.pth"), WEIGHTS)


@pytest.mark.parametrize(("token", "remedy"), [(TOKEN, "Ask for access"), ("", "set HF_TOKEN")])
def test_a_gated_model_explains_itself(hub, monkeypatch, token, remedy):
    save(llava(), "first/model.safetensors")
    hub.approved = set()
    monkeypatch.setenv("HF_TOKEN", token)
    message = refusal("hf://org/model")
    assert (GATED in message, remedy in message, "HF_TOKEN" in message) == (True, True, not token)


def test_a_rate_limit_is_waited_for_aloud(hub):
    save(llava(), "first/model.safetensors")
    hub.fault = lambda request: hub.limit(0 if len(hub.requests) == 3 else 99, seconds=1)
    result = processes.streamvit("inspect", "hf://org/model")
    assert (result.returncode, result.stderr) == (
        0,
        "warning: Waiting 1 s for hf://org/model/model.safetensors: the server answered 429 Too "
        "Many Requests.\n",
    )


def test_a_hub_that_fails_is_asked_nine_times_and_its_limits_mean_no_pause(hub, pauses):
    hub.fault = lambda request: 503 if "/tree/" in request.path else None
    assert "503 Service Unavailable, in 9 attempts" in refusal("hf://org/model")
    assert (len(hub.requests), pauses) == (1 + 9, [0] * 8)


def test_a_listing_goes_on_from_the_page_that_failed(hub):
    save_shards(llava(), "first")
    hub.page_size = 1
    hub.fault = lambda request: 503 if len(hub.requests) == 4 else None
    assert_same(read("hf://org/model"), llava())
    assert sum("cursor=1" in path for _, path, _ in hub.requests) == 1


@pytest.fixture
def stalled(hub):
    """Set once a listing, which is never answered, has been asked for."""
    asked, released = threading.Event(), threading.Event()
    hub.fault = lambda request: (asked.set(), released.wait()) if "/tree/" in request.path else None
    yield asked
    released.set()


def test_a_silent_listing_times_out(hub, stalled, monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.05)
    assert "TimeoutError), in 9 attempts" in refusal("hf://org/model")


def test_a_silent_listing_can_be_interrupted(stalled):
    command = [*processes.COMMAND, "inspect", "hf://org/model"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert stalled.wait(timeout=60)
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=30)[1] == "Interrupted.\n"


def test_netrc_does_not_disturb_a_token(hub, monkeypatch):
    Path("netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", "netrc")
    save(llava(), "first/model.safetensors")
    hub.approved = {TOKEN}
    assert_same(read("hf://org/model"), llava())
    assert "Basic" not in str([hub.requests, hub.storage.requests])


def put_in_the_cache(*paths):
    folder = Path(constants.HF_HUB_CACHE, "models--org--model")
    for name in ("blobs", "refs", "snapshots/first"):
        (folder / name).mkdir(parents=True)
    (folder / "refs/main").write_text("first")
    for path in paths:
        blob = f"blobs/{hashlib.sha256(path.read_bytes()).hexdigest()}"
        (folder / blob).write_bytes(path.read_bytes())
        (folder / "snapshots" / path).symlink_to(f"../../{blob}")
    return folder


def test_what_is_whole_in_the_cache_is_read_there_and_nothing_is_added(hub):
    save_shards(llava(), "first")
    whole, cut, *_ = sorted(Path("first").glob("*.safetensors"))
    folder = put_in_the_cache(whole, cut)
    os.truncate(folder / "snapshots" / cut, 10)
    before = set(folder.rglob("*"))
    assert_same(read("hf://org/model"), llava())
    assert (whole.absolute() in hub.sent, cut.absolute() in hub.sent) == (False, True)
    assert set(folder.rglob("*")) == before


def test_the_cache_does_not_stand_for_a_newer_commit(hub):
    put_in_the_cache(save(llava(), "first/model.safetensors"))
    newer = {name: -value for name, value in llava().items()}
    save(newer, "second/model.safetensors")
    hub.commits["main"] = "second"
    assert_same(read("hf://org/model"), newer)


def test_offline_only_the_cache_is_read(hub, monkeypatch):
    put_in_the_cache(*save_shards(llava(), "first").iterdir())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(read("hf://org/model"), llava())
    assert_same(read("hf://org/model@first"), llava())
    for absent in ("org/other", "org/model@v1", "org/model/a.pth", "buckets/org/model"):
        assert "HF_HUB_OFFLINE is set" in refusal(f"hf://{absent}")
    assert hub.requests == []


@pytest.mark.network
def test_the_oldest_libraries_that_the_remote_extra_allows(hub, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    oldest = [each.replace(">=", "==") for each in project["optional-dependencies"]["remote"]]
    install = ["pip", "install", "--no-deps", "--no-compile", "--target", "oldest", *oldest]
    subprocess.run([sys.executable, "-m", *install], check=True, timeout=300)
    save_shards(llava(), "first")
    environment = os.environ | {"PYTHONPATH": str(Path("oldest").absolute())}
    result = processes.streamvit("run", "hf://org/model", "out.pth", env=environment)
    assert result.returncode == 0, result.stderr
    assert_same(read("out.pth"), llava())


@pytest.mark.network
def test_a_real_cache_gives_the_stamps_that_the_hub_does(monkeypatch):
    from huggingface_hub import hf_hub_download

    name, files = "timm/resnet18.a1_in1k", ("config.json", "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    online = [parse_address(f"hf://{name}/{file}").stamp() for file in files]
    paths = [hf_hub_download(name, file) for file in files]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [parse_address(f"hf://{name}/{file}").stamp() for file in files] == online
    assert_same(read(f"hf://{name}"), read(paths[1]))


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

"""Sources on a web server, which also stands for what all remote sources share."""

import filecmp
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

import streamvit
from bench import samples
from streamvit.engine import budget, plan
from streamvit.io.remote import fetcher, paths
from streamvit.io.remote.secrets import without_secrets
from tests.support import processes
from tests.support.checkpoints import assert_same, filled, llava, read, refusal, save, save_shards
from tests.support.formats import FILE_SAVERS, saved
from tests.support.servers import free_ports, serving

pytestmark = pytest.mark.slow

WEIGHTS = filled({"a": (1500, 1000), "b": (7,), "c": (300, 200), "d": (700_000,)})
VIT = samples.jax_vit_shapes(samples.Stack(2, 256, 2048, 4), image=56, classes=5)


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 1 << 19)


@pytest.fixture
def spills(monkeypatch):
    """The bytes in open scratch files, after each write to one."""
    files, sizes = [], []
    scratch_file, write_at = fetcher.scratch_file, fetcher.write_at

    def watched(*arguments):
        write_at(*arguments)
        sizes.append(sum(os.fstat(each.fileno()).st_size for each in files if not each.closed))

    monkeypatch.setattr(
        fetcher, "scratch_file", lambda at: files.append(scratch_file(at)) or files[-1]
    )
    monkeypatch.setattr(fetcher, "write_at", watched)
    return sizes


def assert_as_if_local(web, source, **options):
    streamvit.convert(f"{web.url}/{source}", "remote.pth", overwrite=True, **options)
    streamvit.convert(source, "local.pth", overwrite=True, **options)
    assert filecmp.cmp("remote.pth", "local.pth", shallow=False)
    assert web.sent_twice() == []


@pytest.mark.parametrize("saver", FILE_SAVERS)
def test_every_format_with_no_byte_fetched_twice(web, spills, saver):
    assert_as_if_local(web, saved(saver, WEIGHTS), dtype="float16")
    assert bool(spills) == (saver in ("npz deflated", "pickle 2"))


@pytest.mark.parametrize("saver", ["safetensors", "npz", "npz deflated", "mindspore", "flax"])
def test_transposes_spill_one_tensor_at_a_time(web, spills, saver):
    assert_as_if_local(web, saved(saver, filled(VIT)), target="timm", image_size=112)
    assert 0 < max(spills) <= 256 * 2048 * 4


def test_views_and_ties_of_one_storage(web):
    base = torch.randn(900, 1200)
    views = {"t": base.T, "rows": base[100:], "other": torch.ones(9), "gaps": base[::2, 5:9]}
    torch.save(views | {"tied": base, "wide": torch.randn(5).expand(4000, 5)}, "in.pth")
    assert_as_if_local(web, "in.pth")


def test_headers_past_the_room_that_keeps_them(web, monkeypatch):
    monkeypatch.setattr(paths, "_MOST_CACHED", 3000)
    streamvit.convert(f"{web.url}/{saved('torch', llava())}", "out.pth")
    assert_same(read("out.pth"), llava())


def test_an_index_brings_its_shards_and_its_config(web):
    save_shards(
        llava(), config={"model_type": "llava", "vision_config": {"num_attention_heads": 2}}
    )
    Path("in/vocab.txt").write_text("a b")
    address = f"{web.url}/in/model.safetensors.index.json"
    streamvit.convert(address, "out/")
    assert_same(read("out"), llava())
    assert Path("out/vocab.txt").read_text() == "a b"
    assert web.sent_twice() == []
    assert processes.streamvit("verify", address, "out/").returncode == 0
    assert processes.streamvit("diff", address, "in").returncode == 0


def test_several_ranges_are_in_flight(web):
    web.fault = lambda request: time.sleep(0.02)
    assert_as_if_local(web, save(WEIGHTS))
    assert web.most_in_flight >= 4


@pytest.mark.parametrize("saver", ["safetensors", "torch", "npz deflated", "mindspore", "flax"])
def test_inspect_fetches_headers_only(web, saver):
    result = processes.streamvit("inspect", f"{web.url}/{saved(saver, WEIGHTS)}", "--json")
    assert len(json.loads(result.stdout)["tensors"]) == len(WEIGHTS)
    assert web.bytes_sent() < 20_000


def test_a_region_fetches_little_and_its_handle_can_be_pickled(web):
    tensor = streamvit.open(f"{web.url}/{save(WEIGHTS)}")["a"][700:702]
    assert np.array_equal(pickle.loads(pickle.dumps(tensor)).numpy(), WEIGHTS["a"][700:702])
    assert web.bytes_sent() < 20_000


def test_load_into(web):
    model = torch.nn.Linear(1000, 1500)
    torch.save(torch.nn.Linear(1000, 1500).state_dict(), "in.pth")
    streamvit.load_into(model, f"{web.url}/in.pth")
    torch.testing.assert_close(dict(model.state_dict()), torch.load("in.pth"), atol=0, rtol=0)
    assert web.sent_twice() == []


@pytest.mark.parametrize(
    "faults", [["drop"], ["short"], [503], ["drop", "short", 500, 503]], ids=str
)
def test_a_server_that_often_fails(web, faults):
    generator = random.Random(0)
    web.fault = lambda request: generator.choice([*faults, *[None] * len(faults), None])
    assert_as_if_local(web, saved("torch", WEIGHTS))


def test_a_server_that_asks_for_a_pause(web):
    times = []
    web.fault = lambda request: times.append(time.monotonic()) or (429 if len(times) == 2 else None)
    assert_as_if_local(web, save(WEIGHTS))
    assert times[2] - times[1] >= 1


@pytest.mark.parametrize("saver", ["torch", "npz", "npz deflated"])
def test_a_checksum_is_verified_without_a_second_pass(web, saver):
    content = bytearray(saved(saver, WEIGHTS).read_bytes())
    content[3_000_000] ^= 1
    Path("in").write_bytes(content)
    assert "checksum" in refusal(f"{web.url}/in")
    assert web.sent_twice() == []


@pytest.mark.parametrize("new_size", [None, 4_000_000])
def test_a_file_that_changes_midway(web, new_size):
    def change(request):
        if request.part.start > 5_000_000:
            os.truncate("in.safetensors", new_size) if new_size else os.utime("in.safetensors")

    web.fault = change
    with pytest.raises(streamvit.Error, match="changed while"):
        streamvit.convert(f"{web.url}/{save(WEIGHTS)}", "out.pth")
    assert os.listdir() == ["in.safetensors"]


def test_an_outage_is_resumed_unless_the_file_has_changed(web, monkeypatch):
    monkeypatch.setattr(plan, "UNIT", 1 << 20)
    address = f"{web.url}/{saved('torch', WEIGHTS)}"
    for has_changed in (False, True):
        web.fault = lambda request: (
            503 if request.part.start > 8e6 < len(request.part) * 80 else None
        )
        with pytest.raises(streamvit.Error, match=r"(?s)503.*9 attempts.*The same command goes on"):
            streamvit.convert(address, "out.pth", overwrite=True)
        web.fault = lambda request: None
        web.sent.clear()
        if has_changed:
            os.utime("in")
        report = streamvit.convert(address, "out.pth", overwrite=True)
        assert (report.bytes_resumed == 0) == (web.bytes_sent() > 4e6) == has_changed
        assert_same(read("out.pth"), WEIGHTS)


def test_a_redirect_is_followed_once_and_gets_no_credentials(web):
    with serving() as mirror:
        web.fault = lambda request: f"{mirror.url}{request.path}?round={len(web.requests)}"
        # Its first addresses expire midway.
        mirror.fault = lambda request: (
            403 if request.part.start > 5e6 and request.path[-2:] == "=2" else None
        )
        streamvit.convert(f"{web.url.replace('//', '//me:secret@')}/{save(WEIGHTS)}", "out.pth")
    assert_same(read("out.pth"), WEIGHTS)
    assert 2 < len(web.requests) < len(mirror.requests) / 2
    assert all("Authorization" in headers for *_, headers in web.requests)
    assert not any("Authorization" in headers for *_, headers in mirror.requests)


@pytest.mark.parametrize("is_the_sessions", [False, True])
def test_headers_from_fsspecs_configuration_stay_with_their_host(web, monkeypatch, is_the_sessions):
    settings = {"headers": {"Private-Token": "secret"}}
    monkeypatch.setitem(
        fsspec.config.conf, "http", {"client_kwargs": settings} if is_the_sessions else settings
    )
    with serving() as mirror:
        web.fault = lambda request: mirror.url + request.path
        assert_same(read(f"{web.url}/{save(WEIGHTS)}"), WEIGHTS)
    assert all("secret" in str(each) for each in web.requests)
    assert "secret" not in str(mirror.requests)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        (" https://me:p@ss@host:8/a@v1/x.pth?sig=1#y", "https://host:8/a@v1/x.pth"),
        ("https://host:8/a@v1/x.pth", "https://host:8/a@v1/x.pth"),
        ("https://token@host/x.pth?mail=a@b", "https://host/x.pth"),
        ("http://me:sec/r?et@host/x.pth", "http://host/x.pth"),
        ("s3://zoo/x.pth?X-Amz-Signature=1", "s3://zoo/x.pth"),
        ("hf://org/model@v1/?.pth", "hf://org/model@v1/?.pth"),
    ],
)
def test_what_is_shown_of_an_address(address, shown):
    assert without_secrets(address) == shown


def test_a_signed_address_that_refuses_head(web):
    save(WEIGHTS, "a b+c.safetensors")
    signed = "/a%20b%2Bc.safetensors?sig=a%2Fb%3D"
    web.fault = lambda request: None if (request.command, request.path) == ("GET", signed) else 403
    assert_same(read(web.url + signed), WEIGHTS)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("whole", "ignores Range"), (403, "403 Forbidden"), (404, "no such file"), (None, "Wrote")],
)
def test_messages_hold_no_secret(web, fault, cause):
    web.fault = lambda request: fault
    address = f"{web.url.replace('//', '//me:secret@')}/{save(WEIGHTS)}?token=secret"
    result = processes.streamvit("run", address, "out.pth")
    printed = result.stdout + result.stderr
    assert result.returncode == (2 if fault else 0)
    assert cause in printed
    assert f"{web.url}/in.safetensors" in printed
    assert "secret" not in printed
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("http://127.0.0.1:{port}/x.pth", "connection refused, in 3 attempts"),
        ("http://127.0.0.1:{port}/model/", "cannot list"),
        ("http://127.0.0.1:port/x.pth", "not a valid address"),
        ("hf://", "not a valid address"),
        ("s3://key:secret@zoo/x.pth", "s3://zoo/x.pth is not a valid address"),
        ("gs://zoo/x.pth", "not gs://"),
    ],
)
def test_addresses_that_lead_nowhere(web, address, cause):
    assert cause in refusal(address.format(port=free_ports(1)[0]))


def test_an_output_is_not_on_the_web(web):
    assert "cannot be an address" in refusal(save(WEIGHTS), f"{web.url}/out.pth")
    assert not web.requests


@pytest.mark.parametrize(
    ("address", "module", "extra"),
    [
        ("hf://org/model", "huggingface_hub", "remote"),
        ("https://127.0.0.1/x", "aiohttp", "remote"),
        ("s3://zoo/x", "s3fs", "s3"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, address, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in refusal(address)


def test_an_interrupt_does_not_wait_for_a_silent_server(web):
    stalled, released = threading.Event(), threading.Event()
    web.fault = lambda request: (
        (stalled.set(), released.wait()) if request.part.start > 1e6 else None
    )
    command = [*processes.COMMAND, "run", f"{web.url}/{save(WEIGHTS)}", "out.pth"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert stalled.wait(timeout=60)
            process.send_signal(signal.SIGTERM)
            assert process.communicate(timeout=30)[1] == "Interrupted.\n"
        finally:
            released.set()
    assert os.listdir() == ["in.safetensors"]


@pytest.mark.parametrize(("options", "bound"), [([], 160), (["--max-memory", "105MiB"], 105)])
def test_memory(web, options, bound):
    samples.write_npz(Path("in.npz"), samples.jax_vit_shapes(samples.Stack(1, 1024, 50_000, 8)))
    address = f"{web.url}/in.npz"
    assert processes.peak_mebibytes(address, "out.pth", "--target", "timm", *options) <= bound
    assert web.sent_twice() == []


def test_a_redirect_within_one_server_is_resolved_once_too(web):
    def sign(request):
        name, _, signed = request.path.partition("?")
        asked = request.headers.get("Range", "")
        if not signed:
            return f"{web.url}{name}?for={asked}"
        return None if signed in ("for=", f"for={asked}") else 403

    web.fault = sign
    assert_same(read(f"{web.url}/{save(WEIGHTS)}"), WEIGHTS)
    resolving = [path for _, path, _ in web.requests if "?" not in path]
    assert len(resolving) == 2 < len(web.requests) / 4  # For its size, and for its bytes.

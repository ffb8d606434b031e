"""Against SeaweedFS."""

import json
import os
from pathlib import Path

import pytest

import streamvit
from streamvit.engine import budget
from streamvit.jobs.convert import convert
from streamvit.options import parse_options
from tests.support import processes
from tests.support.checkpoints import assert_same, filled, llava, read, refusal, save, save_shards
from tests.support.formats import ONE_OF_EACH, saved
from tests.support.s3 import S3_SECRET
from tests.support.servers import free_ports

pytestmark = pytest.mark.conda

WEIGHTS = filled({"a": (3000, 1000), "b": (7,), "c": (300, 200)})


@pytest.fixture
def upload(s3):
    return s3.put


@pytest.mark.parametrize("saver", [*ONE_OF_EACH, "orbax plain"])
def test_every_format(upload, saver):
    streamvit.convert(upload(saved(saver, WEIGHTS)), "out.pth")
    assert_same(read("out.pth"), WEIGHTS)


def test_a_model_folder_by_the_command(upload):
    address = upload(save_shards(llava(), config={"model_type": "llava"}))
    assert processes.peak_mebibytes(f"{address}/", "out/") <= 160
    assert_same(read("out"), llava())
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "llava"


def test_a_file_that_changes_midway(upload, monkeypatch):
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 1 << 18)
    address, changed = upload(save(WEIGHTS)), []

    def change(progress):
        if not changed:
            changed.append(upload(save({name: -value for name, value in WEIGHTS.items()})))

    with pytest.raises(streamvit.Error, match="changed while"):
        convert(address, "out.pth", parse_options({}), change)
    assert os.listdir() == ["in.safetensors"]


def test_without_credentials_only_a_public_bucket_is_read(upload, monkeypatch):
    public, private = upload(save(WEIGHTS), "public"), upload(save(WEIGHTS))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_same(read(public), WEIGHTS)
    assert "AWS_ACCESS_KEY_ID" in refusal(private)


@pytest.mark.parametrize(
    ("variable", "ending", "cause"),
    [
        ({"AWS_SECRET_ACCESS_KEY": f"{S3_SECRET}?"}, "", "403 Forbidden"),
        ({}, ".absent", "no such file"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "", "no connection"),
    ],
)
def test_refusals(upload, variable, ending, cause):
    environment = {name: each.format(port=free_ports(1)[0]) for name, each in variable.items()}
    result = processes.streamvit(
        "inspect", upload(save(WEIGHTS)) + ending, env=os.environ | environment
    )
    [message] = result.stderr.splitlines()
    assert (result.returncode, cause in message, S3_SECRET in message) == (2, True, False)


def test_a_batch_with_a_glob(upload):
    for name in ("a", "b"):
        address = upload(save(WEIGHTS, f"zoo/{name}.safetensors"))
    pattern = address.replace("b.safetensors", "*.safetensors")
    Path("jobs.toml").write_text(f'[[job]]\nsource = "{pattern}"\noutput = "{{stem}}.pth"')
    for status in ("converted", "skipped"):
        assert json.loads(processes.streamvit("batch", "jobs.toml", "--json").stdout)[status] == 2
    assert_same(read("b.pth"), WEIGHTS)

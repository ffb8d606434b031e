"""Output to S3, against SeaweedFS, and against MinIO where the two differ."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import streamvit
from bench import samples
from streamvit.engine import budget, plan
from streamvit.engine.bucket import parts
from streamvit.formats import Data
from streamvit.io.remote import transfer, uploads
from streamvit.io.remote.s3 import _system
from streamvit.io.remote.uploads import Upload
from streamvit.jobs.convert import convert
from streamvit.options import parse_options
from tests.support import families, processes
from tests.support.batches import batch, files_in, statuses, write_jobs
from tests.support.checkpoints import filled, refusal, save, save_shards
from tests.support.hub import serving_hub
from tests.support.strict_s3 import serving_strict_s3
from tests.support.transformers import folder_of

WEIGHTS = filled({"a": (1500, 1000), "b": (7,), "c": (2000, 1500), "d": (1100, 1000)})
OLDER = filled(dict.fromkeys("xyz", (200,)))
SHARDS = {"max_shard_size": 13_000_000}


@pytest.fixture(autouse=True)
def _the_smallest_parts(monkeypatch):
    monkeypatch.setattr(parts, "_USUAL_PART", 5 << 20)
    monkeypatch.setattr(plan, "UNIT", 2 << 20)
    monkeypatch.setattr(budget, "_LARGEST_SLAB", 1 << 19)


def transposed():
    torch.save({name: torch.from_numpy(each).t() for name, each in WEIGHTS.items()}, "in.pth")
    return "in.pth"


def breaking_off(source, output, after, then=KeyboardInterrupt, **options):
    def on_progress(progress):
        if progress.done > after:
            raise then

    with pytest.raises(KeyboardInterrupt if then is KeyboardInterrupt else streamvit.Error):
        convert(source, output, parse_options(options), on_progress)


@pytest.mark.parametrize("size", [0, 1, 5 << 20, (5 << 20) + 1, 10**11, 10**12, 50_000 << 30])
def test_parts_keep_to_the_limits_of_s3(size):
    parts.check_fits(file := plan.PlannedFile("", size, [], [], []))
    found = parts.parts_of(file)
    assert 1 <= len(found) <= 10_000
    assert sum(map(len, found)) == size
    assert all(5 << 20 <= len(part) <= 5 << 30 for part in found[:-1])


def test_a_file_that_needs_larger_parts_is_refused():
    with pytest.raises(streamvit.Error, match="more than an object"):
        parts.check_fits(plan.PlannedFile("", (50_000 << 30) + 1, [], [], []))


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40)), max_size=8), st.randoms())
def test_each_part_is_sent_once_and_whole_in_whatever_order_its_bytes_come(pieces, chance):
    content, segments, writes, sent = b"", [], [], []
    for number, (is_literal, size) in enumerate(pieces):
        data = chance.randbytes(size)
        tensor = SimpleNamespace(name=str(number), nbytes=size)
        segments.append(data if is_literal else Data(tensor, size))
        writes += (
            [] if is_literal else [(len(content) + n, data[n : n + 9]) for n in range(0, size, 9)]
        )
        content += data
    chance.shuffle(writes)
    upload = SimpleNamespace(
        send=lambda n, part, _: sent.append((n, (part.seek(0), part.read())[1]))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "_USUAL_PART", 16)
        patch.setattr(parts, "MIB", 1)
        writer = parts.PartWriter(plan.plan_file("", segments), upload, 0, threading.Event())
    for offset, data in writes:
        writer.write(offset, data)
        writer.complete_to(offset)
    writer.finish()
    assert b"".join(data for _, data in sorted(sent)) == content


@pytest.mark.conda
@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out/", SHARDS),
        ("out/m.safetensors", {"dtype": "bf16"}),
        ("out/m.ckpt", {}),
        ("out/m.pkl", {}),
    ],
)
def test_the_bytes_are_those_of_a_local_run_and_verify_reads_them(s3, output, options):
    source, address = transposed(), s3.address(output)
    streamvit.convert(source, output, **options)
    assert streamvit.convert(source, address, dry_run=True, **options).files[0].startswith("s3://")
    assert s3.names() == []
    streamvit.convert(source, address, **options)
    assert (s3.files("out/"), s3.open_uploads()) == (files_in("out"), [])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert processes.streamvit("verify", source, address, *flags).returncode == 0


@pytest.mark.conda
def test_a_gguf_and_its_mmproj_and_a_folder_with_side_files(s3):
    source = folder_of(families.smolvlm())
    Path("in/LICENSE").touch()
    for output in ("out/m.gguf", "out/folder/"):
        streamvit.convert(source, output)
        streamvit.convert(source, s3.address(output))
    assert s3.files("out/") == files_in("out")


@pytest.mark.conda
def test_nothing_is_seen_until_all_is_whole_and_the_index_comes_last(s3, monkeypatch):
    address, complete, seen = s3.address("out/"), Upload.complete, []
    streamvit.convert(save_shards(OLDER, "old", {"model_type": "x"}), address, max_shard_size=900)
    s3.client.put_object(Bucket="zoo", Key=f"{Path.cwd().name}/out/notes.txt", Body=b"mine")
    older = s3.names("out/")
    assert "--overwrite" in refusal(save(WEIGHTS), address)

    def visible():
        return [name for name in s3.names("out/") if not name.startswith(".")]

    def on_progress(progress):
        assert visible() == older

    monkeypatch.setattr(Upload, "complete", lambda *a: (seen.append(visible()), complete(*a)))
    convert("in.safetensors", address, parse_options(SHARDS | {"overwrite": True}), on_progress)
    assert seen[0] == ["notes.txt"]
    assert set(s3.names("out/")) - set(seen[-1]) == {"model.safetensors.index.json"}
    assert "config.json" not in s3.names("out/")


@pytest.mark.conda
@pytest.mark.parametrize("output", ["out/m.ckpt", "out/"])
def test_a_rerun_resumes_from_the_bucket_alone(each_s3, output):
    source = transposed()
    streamvit.convert(source, output)
    breaking_off(source, each_s3.address(output), 12_000_000)
    breaking_off(source, each_s3.address(output), 21_000_000)
    assert streamvit.convert(source, each_s3.address(output)).bytes_resumed > 4_000_000
    assert (each_s3.files("out/"), each_s3.open_uploads()) == (files_in("out"), [])


@pytest.mark.conda
def test_another_plan_or_a_lost_upload_begins_again_and_leaves_nothing_open(each_s3):
    source, address = save(WEIGHTS), each_s3.address("out/")
    streamvit.convert(source, "out/")
    breaking_off(source, address, 15_000_000, **SHARDS)
    breaking_off(source, address, 15_000_000)
    upload, _ = each_s3.open_uploads()
    each_s3.client.abort_multipart_upload(
        Bucket="zoo", Key=upload["Key"], UploadId=upload["UploadId"]
    )
    assert streamvit.convert(source, address).bytes_resumed == 0
    assert (each_s3.files("out/"), each_s3.open_uploads()) == (files_in("out"), [])


@pytest.mark.conda
def test_a_run_that_another_has_overtaken_publishes_nothing(s3):
    address, other = s3.address("m.safetensors"), []

    def overtake(progress):
        if not other:
            other.append(streamvit.convert(save(OLDER, "other.safetensors"), address))

    with pytest.raises(streamvit.Error, match="Another run"):
        convert(save(WEIGHTS), address, parse_options({"overwrite": True}), overtake)
    streamvit.convert("other.safetensors", "out/m.safetensors")
    assert (s3.files(), s3.open_uploads()) == (files_in("out"), [])


def interrupted_at(monkeypatch, owner, name, is_due, *job, **options):
    """Just before the first call of that function for which `is_due` holds."""
    real = getattr(owner, name)

    def call(*arguments):
        if is_due(*arguments):
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, call)
        with pytest.raises(KeyboardInterrupt):
            streamvit.convert(*job, **options)


def is_the_index(upload, *_):
    return upload.path.name.endswith(".index.json")


@pytest.mark.conda
def test_a_rerun_finishes_the_publishing_of_a_remote_source_with_checksums(each_s3, monkeypatch):
    torch.save({name: torch.from_numpy(each) for name, each in OLDER.items()}, "in.pth")
    job = each_s3.put(Path("in.pth")), each_s3.address("out/")
    streamvit.convert("in.pth", "out/", max_shard_size=900)
    Path("out/tokenizer.json").write_text("{}")  # The user's own, and of no older checkpoint.
    each_s3.put(Path("out/tokenizer.json"))
    options = {"max_shard_size": 900, "accept": "other-files"}
    interrupted_at(monkeypatch, Upload, "complete", is_the_index, *job, **options)
    assert streamvit.convert(*job, **options).bytes_resumed == 2400
    assert (each_s3.files("out/"), each_s3.open_uploads()) == (files_in("out"), [])


@pytest.mark.conda
def test_no_older_side_file_outlasts_a_kill_among_the_deletions(s3, monkeypatch):
    def is_the_config(path):
        return path.name == "config.json"

    job = save(OLDER), s3.address("out/")
    streamvit.convert(save_shards(OLDER, "old", {"model_type": "x"}), job[1], max_shard_size=900)
    interrupted_at(monkeypatch, uploads, "delete", is_the_config, *job, overwrite=True)
    streamvit.convert(*job, overwrite=True)
    streamvit.convert(job[0], "out/")
    assert s3.files("out/") == files_in("out")


@pytest.mark.conda
def test_only_the_uploads_that_a_sound_record_names_are_aborted(each_s3):
    def begin(name):
        key = f"{Path.cwd().name}/{name}"
        return each_s3.client.create_multipart_upload(Bucket="zoo", Key=key)["UploadId"]

    foreign, outside = begin("out/model.safetensors.index.json"), begin("other")
    begin("out/orphan")  # Its run was killed before it could store the id.
    work = Path("out/.streamvit-00000000")
    work.mkdir(parents=True)
    for number, (maker, ids) in enumerate(
        [("a", {"orphan": ""}), ("b", {f"/{Path.cwd().name}/other": outside}), (1, {}), ("c", [])]
    ):
        (work / f"{number}.json").write_text(json.dumps({"maker": maker, "ids": ids}))
    streamvit.convert(save(OLDER), each_s3.put(Path("out")), max_shard_size=900)
    assert {each["UploadId"] for each in each_s3.open_uploads()} == {foreign, outside}
    assert not each_s3.names("out/.streamvit")


@pytest.mark.conda
def test_a_part_has_an_md5_and_no_checksum_that_its_upload_has_not_announced(s3):
    sent, address = [], s3.address("m.safetensors")
    streamvit.convert(save(OLDER), address)
    events = _system(os.getpid(), False).s3.meta.events
    events.register("before-send.s3.UploadPart", lambda request, **_: sent.extend(request.headers))
    streamvit.convert("in.safetensors", address, overwrite=True)
    assert "Content-MD5" in sent
    assert not [name for name in sent if "checksum" in name.lower()]


@pytest.mark.conda
def test_a_refusal_leaves_no_upload_open(s3):
    source = save(WEIGHTS | {"z": np.array([7e4], "f4")})
    assert "infinite" in refusal(source, s3.address("out/"), dtype="fp16", max_shard_size=7 * 10**6)
    assert "checksums of bytes that follow" in refusal(source, s3.address("m.pth"))
    assert "no index" in refusal(source, s3.address("out/"), format="orbax")
    assert "s3://" in refusal(source, "hf://org/model")
    assert (s3.names(), s3.open_uploads()) == ([], [])
    there = s3.put(source)
    assert "is the source" in refusal(there, there, overwrite=True)
    assert "own folder" in refusal(there, s3.address(""), overwrite=True)


@pytest.mark.conda
def test_a_batch_skips_what_it_has_uploaded(s3):
    write_jobs(
        [{"source": str(save(OLDER)), "output": s3.address(out)} for out in ("a/", "b.ckpt")]
    )
    assert set(statuses(batch()).values()) == {"converted"}
    assert set(statuses(batch()).values()) == {"skipped"}
    save(filled({"w": (3,)}))
    assert set(statuses(batch()).values()) == {"converted"}


@pytest.mark.conda
def test_a_batch_replaces_no_object_that_it_reads(s3):
    Path("a").mkdir()
    there = s3.put(save(OLDER, "a/model.safetensors"))
    replacing = {"source": str(save(OLDER)), "output": s3.address("a/"), "overwrite": True}
    write_jobs([replacing, {"source": there, "output": "b.ckpt"}])
    assert f"It would replace {there}" in batch()["jobs"][0]["error"]


@pytest.mark.conda
def test_the_workers_of_a_cluster_upload_the_shards(s3, monkeypatch):
    monkeypatch.setattr(parts, "_USUAL_PART", 16 << 20)  # As the workers have it.
    source = save(WEIGHTS)
    streamvit.convert(source, "out/", **SHARDS)
    streamvit.convert(s3.put(source), s3.address("out/"), cluster="local", **SHARDS)
    assert (s3.files("out/"), s3.open_uploads()) == (files_in("out"), [])


# No file of more than 32 MiB can be written, so there is no copy on the disk.
_WITH_A_SMALL_DISK = ["bash", "-c", 'ulimit -f 32768 && exec "$@"', "-"]


@pytest.mark.conda
@pytest.mark.large
def test_a_model_goes_from_the_hub_to_s3_through_an_expiry_and_a_restart(s3, monkeypatch, is_full):
    size, language = (4e9, (9, 4096, 11008, 32)) if is_full else (6e8, (3, 2048, 5504, 16))
    model = samples.Llava(samples.Stack(*language), samples.Stack(2, 1024, 4096, 16))
    samples.write_llava(Path("c0ffee"), model, shard_size=int(size / 2))
    job = ["hf://org/model", s3.address("out/"), "--dtype", "bf16", "--json"]
    command = [*_WITH_A_SMALL_DISK, sys.executable, "-c", processes.MEASURE, *processes.COMMAND]
    with (
        serving_hub(monkeypatch, main="c0ffee") as hub,
        subprocess.Popen([*command, "run", *job], stdout=subprocess.PIPE) as process,
    ):
        for share, mishaps in [(0.2, [hub.expire_signatures]), (0.5, [s3.close, s3.start])]:
            while hub.bytes_sent() < share * size:
                assert process.poll() is None
                time.sleep(0.02)
            for mishap in mishaps:
                mishap()
        report = json.loads(process.communicate(timeout=600)[0])
    peak = int(Path("peak").read_text()) / 1024
    print(f"Peak: {peak:.0f} MiB, in {report.get('seconds')} s")
    assert report.get("bytes_written", 0) > size, report
    assert hub.storage.refusals > 0
    assert peak <= 150
    assert processes.streamvit("verify", "c0ffee", *job[1:]).returncode == 0
    for name in s3.names():
        s3.client.delete_object(Bucket="zoo", Key=f"{Path.cwd().name}/{name}")


def test_a_directory_bucket_gets_no_md5_and_only_prefixes_that_are_folders(monkeypatch):
    job = save(WEIGHTS), "s3://zoo--use1-az4--x-s3/out/"
    streamvit.convert(job[0], "out/", **SHARDS)
    with serving_strict_s3(monkeypatch) as server:
        # As a run leaves them that was killed while it began its uploads.
        server.uploads |= {id: ("out/orphan", "a", {}) for id in "12"}
        notice = json.dumps({"maker": "a", "ids": {"orphan": ""}}).encode()
        server.objects["out/.streamvit-00000000/a.json"] = notice, ""
        breaking_off(*job, 15_000_000, **SHARDS)
        assert streamvit.convert(*job, **SHARDS).bytes_resumed > 4_000_000
    assert (server.files("out/"), server.uploads, server.refusals) == (files_in("out"), {}, [])


def test_a_run_never_waits_to_write_a_key_again(monkeypatch):
    job = save(WEIGHTS), "s3://zoo/out/"
    streamvit.convert(job[0], "out/", **SHARDS)
    monkeypatch.setattr(transfer, "_ATTEMPTS", 1)
    with serving_strict_s3(monkeypatch) as server:
        server.pause = 3600
        interrupted_at(monkeypatch, Upload, "complete", is_the_index, *job, **SHARDS)
        assert (429, "TooManyRequests") in server.refusals
        server.busy_until.clear()
        assert streamvit.convert(*job, **SHARDS).bytes_resumed > 22_000_000
    assert (server.files("out/"), server.uploads) == (files_in("out"), {})

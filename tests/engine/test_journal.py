import errno
import filecmp
import json
import os
import random
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import streamvit
from bench import samples
from streamvit.engine import plan
from streamvit.formats import Data
from streamvit.io.files import Checksum
from streamvit.tensor import in_memory
from streamvit.tensor.arrays import Cast, Strided
from streamvit.tensor.dtypes import DType
from tests.support import faults, processes
from tests.support.batches import batch, write_jobs
from tests.support.checkpoints import assert_same, filled, interrupt, jax_vit, read, refusal, save
from tests.support.servers import serving

OUTPUTS = [
    *({"output": f"out{suffix}"} for suffix in (".safetensors", ".pth", ".ckpt", ".npz")),
    *({"output": f"out{suffix}"} for suffix in (".msgpack", ".pkl")),
    {"output": "out/", "format": "orbax"},
    {"output": "out/", "max_shard_size": 150_000},
    {"output": "out/", "max_shard_size": 150_000, "format": "torch"},
    {"output": "out/", "max_shard_size": 150_000, "format": "mindspore"},
]


def weights():
    values = filled({"a": (300, 200), "b": (7,), "c": (150, 300), "d": (40_000,), "e": (90, 90)})
    return values | {"c": values["c"].T}


def visible(output):
    """What a consumer finds under the output's name."""
    return {
        os.path.join(folder, name): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(".", followlinks=True)
        for name in names
        if Path(folder, name).parts[0] == output.rstrip("/")
        and ".streamvit" not in folder
        and Path(folder, name).exists()
    }


def older_output(keywords):
    shutil.rmtree("out", ignore_errors=True)
    older = save(filled({"a": (200, 200), "x": (200, 200), "y": (3,)}), "older.safetensors")
    streamvit.convert(**keywords | {"source": older})
    if Path("out").is_dir():
        Path("out/notes.txt").write_text("mine")
    return visible(keywords["output"])


def break_and_resume(keywords, fault, step, after):
    """Returns the bytes that the second run did not have to write."""
    before = older_output(keywords)
    status = faults.run_with(fault, step, keywords | {"threads": 1 + step % 2})
    assert status == (-signal.SIGKILL if fault in ("kill", "power cut") else 0)
    assert visible(keywords["output"]) in (before, after), (fault, step)
    report = streamvit.convert(**keywords, threads=3)
    assert visible(keywords["output"]) == after, (fault, step)
    assert not list(Path().rglob(".streamvit*"))
    assert not any(path.is_symlink() for path in Path().rglob("*"))
    return report.bytes_resumed


def unbroken(keywords):
    """The steps of a run that replaces an older output, and what it gives."""
    older_output(keywords)
    return faults.steps_of(keywords), visible(keywords["output"])


@pytest.mark.slow
@pytest.mark.usefixtures("small_units")
@pytest.mark.parametrize("number", range(len(OUTPUTS)))
def test_ten_kills_and_four_write_errors_for_each_output(number):
    (np.savez_compressed if number % 2 else np.savez)("in.npz", **weights())
    keywords = {"source": "in.npz", "overwrite": True, **OUTPUTS[number]}
    steps, after = unbroken(keywords)
    assert_same(read(keywords["output"]), weights())
    generator = random.Random(number)
    kinds = ["kill", "power cut"] * 5 + ["EIO", "ENOSPC"] * 2
    points = generator.sample(range(1, len(steps) + 1), len(kinds))
    resumed = [break_and_resume(keywords, *each, after) for each in zip(kinds, points, strict=True)]
    assert any(resumed)


@pytest.mark.slow
@pytest.mark.usefixtures("small_units")
@pytest.mark.parametrize("output", OUTPUTS[6:8], ids=["orbax", "shards"])
def test_a_folder_is_one_whole_checkpoint_at_every_step_of_its_swap(output):
    np.savez("in.npz", **weights())
    keywords = {"source": "in.npz", "overwrite": True, **output}
    steps, after = unbroken(keywords)
    first, last = steps.index("exchange"), len(steps) - steps[::-1].index("exchange")
    for step in range(first + 1, last + 2):
        break_and_resume(keywords, "kill", step, after)


@pytest.mark.usefixtures("small_units")
def test_a_swap_that_is_undone_keeps_the_work_and_a_batch_goes_on():
    Path("out").mkdir()
    keywords = {"source": str(save(weights())), "output": "out/", "format": "orbax"}
    steps = faults.steps_of(keywords)
    shutil.rmtree("out")
    Path("out").mkdir()
    faults.run_with("kill", steps.index("exchange") + 1, keywords)
    [job] = batch(write_jobs([keywords]))["jobs"]
    assert job["report"]["bytes_resumed"] > 400_000
    assert_same(read("out"), read("in.safetensors"))


@pytest.mark.usefixtures("small_units")
def test_a_new_folder_that_was_published_just_before_the_kill():
    keywords = {"source": str(save(weights())), "output": "out/", "overwrite": True}
    steps = faults.steps_of(keywords)
    shutil.rmtree("out")
    faults.run_with("kill", steps.index("replace") + 2, keywords)
    assert list(Path().glob(".streamvit*"))
    streamvit.convert(**keywords)
    assert sorted(os.listdir()) == ["in.safetensors", "out"]


def rewrite_under_the_old_time(source, work):
    status = source.stat()
    time.sleep(0.02)  # The clock of a file system is coarse.
    save({name: -np.ascontiguousarray(value) for name, value in weights().items()})
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.usefixtures("small_units")
@pytest.mark.parametrize(
    "spoil",
    [
        rewrite_under_the_old_time,
        lambda source, work: os.utime(source, (0, 0)),
        lambda source, work: os.truncate(work / "new/out.pth", 1000),
        lambda source, work: (work / "new/out.pth").unlink(),
        lambda source, work: (work / "journal").write_bytes(b"\xff" * 99),
    ],
)
def test_a_changed_source_or_spoiled_work_starts_afresh(spoil):
    source = save(weights())
    spoil(source, interrupt(source))
    assert streamvit.convert(source, "out.pth").bytes_resumed == 0
    assert_same(read("out.pth"), read(source))


@pytest.mark.usefixtures("small_units")
def test_a_plan_that_differs_only_in_its_values_starts_afresh():
    source = save(jax_vit())
    options = {"target": "timm", "image_size": 400}
    interrupt(source, resize="bilinear", **options)
    assert streamvit.convert(source, "out.pth", resize="bicubic", **options).bytes_resumed == 0
    interrupt(source, "again.pth", resize="bicubic", **options)
    assert streamvit.convert(source, "again.pth", resize="bicubic", **options).bytes_resumed > 0
    assert filecmp.cmp("out.pth", "again.pth", shallow=False)


@pytest.mark.usefixtures("small_units")
def test_a_plan_that_differs_only_in_a_name_starts_afresh():
    """The journal keeps CRCs by name, and an .npz has its names only in its last bytes written."""
    source = save(weights())
    interrupt(source, "out.npz", rename="a=x")
    streamvit.convert(source, "out.npz", rename="a=y")
    assert np.array_equal(np.load("out.npz")["y"], weights()["a"])


@pytest.mark.usefixtures("small_units")
def test_a_torn_line_costs_only_its_own_mark():
    source = save(weights())
    journal = interrupt(source) / "journal"
    os.truncate(journal, journal.stat().st_size - 5)
    interrupt(source, after=550_000)
    assert streamvit.convert(source, "out.pth").bytes_resumed > 400_000
    assert_same(read("out.pth"), read(source))


@pytest.mark.usefixtures("small_units")
def test_a_refusal_keeps_the_work_and_counts_it_as_space(monkeypatch):
    source = save(weights())
    Path("out.pth").touch()
    interrupt(source, overwrite=True)
    assert "--overwrite" in refusal(source, "out.pth")
    usage = shutil.disk_usage(".")._replace(free=300_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert streamvit.convert(source, "out.pth", overwrite=True).bytes_resumed > 300_000


@pytest.mark.usefixtures("small_units")
def test_a_fault_of_the_source_keeps_nothing():
    np.savez("in.npz", **weights(), z=np.array([7e4], "f4"))
    assert "infinite" in refusal("in.npz", dtype="float16")


@pytest.mark.usefixtures("small_units")
def test_a_full_disk_says_that_the_work_is_kept(monkeypatch):
    pwrite = os.pwrite

    def filling(descriptor, data, offset):
        if offset > 400_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", filling)
    with pytest.raises(streamvit.Error, match=r"Free some space.* The same command goes on"):
        streamvit.convert(save(weights()), "out.safetensors")


@pytest.mark.usefixtures("small_units")
def test_checksums_that_an_earlier_run_did_not_reach_are_verified(monkeypatch):
    np.savez("in.npz", **weights())
    content = bytearray(Path("in.npz").read_bytes())
    content[1000] ^= 1
    Path("in.npz").write_bytes(content)

    def dawdle(self, give_up, fetcher):
        while not give_up():
            time.sleep(0.001)

    with monkeypatch.context() as patch:
        patch.setattr(Checksum, "verify", dawdle)
        interrupt("in.npz", threads=2)
    with pytest.raises(streamvit.Error, match="checksum"):
        streamvit.convert("in.npz", "out.pth")


def test_plans_that_differ_only_in_an_operation_have_different_digests():
    @dataclass(frozen=True)
    class Negated(Cast):
        operation = "negate"

    @dataclass(frozen=True)
    class Doubled(Cast):
        operation = "double"

    def digest(kind):
        tensor = streamvit.Tensor(
            "x", kind(in_memory.filled(1, DType.FLOAT32, (4,)), DType.FLOAT16), ()
        )
        return plan.digest_of([plan.plan_file("", [Data(tensor, tensor.nbytes)])], {})

    assert len({digest(kind) for kind in (Cast, Negated, Doubled)}) == 3


@pytest.mark.slow
def test_at_full_size_a_kill_costs_little_and_other_resources_go_on():
    samples.write_npz(Path("in.npz"), {"x": (1 << 14, 1 << 13), "y": (1 << 25,)})
    arguments = ["run", "in.npz", "out.pth", "--quiet"]
    with subprocess.Popen([*processes.COMMAND, *arguments, "--threads", "2"]) as process:
        while not any(path.read_text().count("\n") > 2 for path in Path().glob(".*/journal")):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    result = processes.streamvit(*arguments, "--json", "--threads", 1, "--max-memory", "80MiB")
    assert json.loads(result.stdout)["bytes_resumed"] >= 256 << 20
    streamvit.convert("in.npz", "unbroken.pth")
    assert filecmp.cmp("out.pth", "unbroken.pth", shallow=False)


@pytest.mark.parametrize("shape", [(1 << 15, 1 << 15), (1000, 10**7), (10**7, 1000), (1 << 31,)])
@pytest.mark.parametrize("fast_axis", [0, -1])
def test_no_unit_of_any_tensor_is_large(shape, fast_axis):
    array = Strided.in_c_order(None, DType.FLOAT32, shape[::-1] if fast_axis == 0 else shape)
    array = array.permute(tuple(reversed(range(len(shape))))) if fast_axis == 0 else array
    tensor = streamvit.Tensor("x", array, ())
    sizes = [unit.size for unit in plan.plan_file("", [Data(tensor, tensor.nbytes)]).units()]
    assert max(sizes) <= 128 << 20
    assert sum(sizes) == tensor.nbytes


@pytest.mark.usefixtures("small_units")
def test_bytes_from_a_server_are_kept_only_once_their_checksum_has_passed():
    values = filled({"first": (100_000,), "long": (400_000,)})
    np.savez("in.npz", **values)
    good = Path("in.npz").read_bytes()

    def serve(content):
        Path("in.npz").write_bytes(content)
        os.utime("in.npz", (1, 1))

    with serving() as web:
        serve(good[:600_000] + b"garbled" + good[600_007:])
        interrupt(f"{web.url}/in.npz", "out.safetensors", after=1_500_000, threads=1)
        serve(good)
        report = streamvit.convert(f"{web.url}/in.npz", "out.safetensors")
    assert_same(read("out.safetensors"), values)
    assert 0 < report.bytes_resumed <= 400_000

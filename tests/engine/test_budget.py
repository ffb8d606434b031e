"""Peaks are the kernel's figures for whole `streamvit run` processes."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from bench import samples
from tests.support import expected
from tests.support.checkpoints import assert_same
from tests.support.frameworks import load_in_torch
from tests.support.processes import peak_mebibytes, streamvit

pytestmark = pytest.mark.slow

SMALL = samples.Llava(samples.Stack(2, 1024, 4096, 8), samples.Stack(2, 1024, 4096, 8), 8192)
JOBS = {
    "llava": ["llava", "out.ckpt", "--target", "mindspore"],
    "cast": ["llava", "out.safetensors", "--target", "mindspore", "--dtype", "bf16"],
    "transpose": ["vit.npz", "out.pth", "--target", "mmseg"],
    "both": ["vit.npz", "out.pth", "--target", "mmseg", "--dtype", "bf16"],
}


def write_sources(folder, depth=2, growth=1):
    language = replace(SMALL.language, depth=depth)
    samples.write_llava(
        folder / "llava", replace(SMALL, language=language, vocabulary=8192 * growth)
    )
    stack = samples.Stack(depth, 1024, 4096 * growth, 8)
    samples.write_npz(folder / "vit.npz", samples.jax_vit_shapes(stack))


@pytest.fixture(scope="module")
def sources(tmp_path_factory, is_full):
    """About 130 MB each; then with many more blocks; then with tensors of 128 or 256 MiB."""
    root = tmp_path_factory.mktemp("sources")
    write_sources(root / "small")
    write_sources(root / "deep", depth=20 if is_full else 8)
    write_sources(root / "wide", depth=1, growth=16 if is_full else 8)
    yield root
    shutil.rmtree(root)


def arguments(sources, size, job):
    return [sources / size / JOBS[job][0], *JOBS[job][1:]]


@pytest.mark.parametrize("job", JOBS)
def test_the_peak_grows_with_neither_the_model_nor_its_largest_tensor(sources, job):
    # With more threads, it is chance whether a small source touches all of every buffer.
    small, deep, wide = (
        peak_mebibytes(*arguments(sources, size, job), "--threads", 1)
        for size in ("small", "deep", "wide")
    )
    assert max(deep, wide) <= small + 6
    for size in ("deep", "wide"):
        assert peak_mebibytes(*arguments(sources, size, job)) <= (75 if job == "llava" else 100)


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("job", JOBS)
def test_a_ceiling_of_80_mib_holds(sources, job, threads):
    options = ["--max-memory", "80MiB", "--threads", threads]
    assert peak_mebibytes(*arguments(sources, "wide", job), *options) <= 80


@pytest.mark.parametrize("job", JOBS)
def test_a_ceiling_too_low_is_refused_with_one_that_holds(sources, job):
    command = arguments(sources, "small", job)
    refused = streamvit("run", *command, "--max-memory", "20MiB")
    assert (refused.returncode, list(Path().iterdir())) == (2, [])
    lowest = int(re.search(r"--max-memory (\d+)MiB", refused.stderr)[1])
    assert peak_mebibytes(*command, "--max-memory", f"{lowest}MiB") <= lowest
    assert streamvit("run", *command, "--max-memory", f"{lowest - 4}MiB").stderr.count("lowest")


@pytest.mark.parametrize("output", ["out.safetensors", "out.pth"])
def test_the_ceiling_holds_for_many_small_tensors(output):
    np.savez("in.npz", **{f"blocks.{index}.weight": np.ones(2) for index in range(20_000)})
    refused = streamvit("run", "in.npz", output, "--max-memory", "20MiB")
    lowest = int(re.search(r"--max-memory (\d+)MiB", refused.stderr)[1])
    assert peak_mebibytes("in.npz", output, "--max-memory", f"{lowest}MiB") <= lowest


@pytest.mark.parametrize("output", ["out.ckpt", "out.safetensors"])
def test_files_larger_than_the_address_space(output):
    samples.write_llava(Path("in"), replace(SMALL, vocabulary=280_000), is_hollow=True)
    options = ["--target", "mindspore", "--threads", 16]
    result = streamvit("run", "in", output, *options, limits=f"-v {1 << 20}")
    assert result.returncode == 0, result.stderr
    assert Path(output).stat().st_size > 1 << 30


@pytest.fixture
def vit_huge(is_full):
    return samples.VIT_H if is_full else replace(samples.VIT_H, depth=4)


def test_vit_huge_to_mmseg(vit_huge):
    samples.write_npz(Path("ViT-H_14.npz"), samples.jax_vit_shapes(vit_huge))
    assert peak_mebibytes("ViT-H_14.npz", "out.pth", "--target", "mmseg") <= 100
    with np.load("ViT-H_14.npz") as source:
        wanted = expected.mmseg_vit(source)
    assert len(wanted) == 6 + vit_huge.depth * 12
    assert_same(load_in_torch("out.pth", mmap=True), wanted)


def test_vit_huge_to_aitemplate_and_to_four_stages(vit_huge):
    samples.write_npz(Path("vit.npz"), samples.timm_vit_shapes(vit_huge))
    source = np.load("vit.npz")
    assert peak_mebibytes("vit.npz", "out.pkl", "--target", "aitemplate", "--set", "batch=8") <= 100
    written = np.load("out.pkl", allow_pickle=True)
    assert len(written) == len(source) + 1 + vit_huge.depth
    for name in (f"blocks.{vit_huge.depth - 1}.attn.qkv.weight", "pos_embed"):
        np.testing.assert_array_equal(written[name.replace(".", "_")], source[name].astype("f2"))

    stages = ",".join([str(vit_huge.depth // 4)] * 4)
    assert peak_mebibytes("vit.npz", "out/", "--target", "mae", "--pipeline", stages) <= 100
    last = load_file("out/model-00004-of-00004.safetensors")
    assert len(last) == vit_huge.depth // 4 * 12 + 4
    assert_same(last, {name: source[name] for name in last})


def test_a_large_resize_stays_within_the_bound():
    samples.write_npz(Path("in.npz"), samples.timm_vit_shapes(samples.Stack(1, 1024, 64, 8), 1792))
    assert peak_mebibytes("in.npz", "out.pth", "--target", "timm", "--image-size", 3584) <= 100
    assert Path("out.pth").stat().st_size > 256 << 20


LOAD = """
import resource, sys, torch, streamvit
from streamvit import load_into
model = torch.nn.Linear(1 << 13, 1 << 14, bias=False, dtype=torch.float16)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
load_into(model, "in.npz")
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


def test_load_into_holds_no_second_copy():
    samples.write_npz(Path("in.npz"), {"weight": (1 << 14, 1 << 13)})
    # Through a shell, so that the child does not start from pytest's own peak.
    command = ["sh", "-c", '"$@"; exit $?', "-", sys.executable, "-c", LOAD]
    # A copy would take 256 MiB. The allocator keeps more or less of torch's temporaries each time.
    assert 0 < float(subprocess.check_output(command)) <= 64

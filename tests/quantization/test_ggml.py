"""Finding llama.cpp's library, telling its builds apart, and the types that gguf's cannot read."""

import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

import streamvit
from streamvit.quantization.ggml import library
from streamvit.tensor.block_types import BLOCK_TYPES
from tests.support import llama_cpp
from tests.support.batches import batch, statuses, write_jobs
from tests.support.checkpoints import interrupt, read, refusal
from tests.support.gguf import language, written_by_the_library
from tests.support.transformers import folder_of

pytestmark = pytest.mark.conda

REAL = llama_cpp.HOME / "lib/libggml-base.so"
MIX = {"quantize": "q4_k_m"}


@pytest.fixture
def source():
    return folder_of(language("llama", hidden_size=256, intermediate_size=512))


def copied(origin, place):
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(origin, place))


@pytest.fixture
def homebrew():
    """Each formula has a keg in the Cellar, and the prefix links to their files."""
    copied(llama_cpp.HOME / "bin/llama-quantize", "brew/Cellar/llama.cpp/9222/bin/llama-quantize")
    copied(REAL, "brew/Cellar/ggml/0.12.0/lib/libggml-base.0.dylib")
    for link, target in {
        "bin/llama-quantize": "llama.cpp/9222/bin/llama-quantize",
        "lib/libggml-base.0.dylib": "ggml/0.12.0/lib/libggml-base.0.dylib",
        "opt/llama.cpp": "llama.cpp/9222",
        "opt/ggml": "ggml/0.12.0",
    }.items():
        Path("brew", link).parent.mkdir(exist_ok=True)
        Path("brew", link).symlink_to(f"../Cellar/{target}")


@pytest.mark.usefixtures("homebrew")
@pytest.mark.parametrize(
    ("programs", "named"),
    [("bin", None), ("opt/llama.cpp/bin", None), ("none", "brew"), ("none", "brew/opt/llama.cpp")],
)
def test_it_is_found_as_homebrew_installs_it(source, programs, named, monkeypatch):
    monkeypatch.setenv("PATH", str(Path("brew", programs).absolute()))
    streamvit.convert(source, "out.gguf", ggml=named, **MIX)
    streamvit.convert(source, "expected.gguf", ggml=REAL, **MIX)
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()


def test_a_programs_own_library_comes_before_that_of_the_prefix_that_links_it(monkeypatch):
    program = copied(llama_cpp.HOME / "bin/llama-quantize", "build/bin/llama-quantize")
    shared = copied(REAL, "usr/lib/x86_64-linux-gnu/libggml-base.so.0")
    Path("usr/bin").mkdir()
    Path("usr/bin/llama-quantize").symlink_to(program.absolute())
    monkeypatch.setenv("PATH", str(Path("usr/bin").absolute()))
    assert library.find_library(None).path.samefile(shared)
    own = copied(REAL, "build/bin/libggml-base.so")
    assert library.find_library(None).path.samefile(own)


def test_a_library_that_is_named_wrongly_asks_for_no_install(source):
    for named in ("in", "in/config.json"):
        message = refusal(source, "out.gguf", ggml=named, **MIX)
        assert ("Give --ggml" in message, "nstall" in message) == (True, False)


def test_an_install_without_the_library_is_not_told_to_install(source, monkeypatch):
    monkeypatch.setenv("PATH", str(Path("static/bin").absolute()))
    assert "brew install" in refusal(source, "out.gguf", **MIX)
    copied(llama_cpp.HOME / "bin/llama-quantize", "static/bin/llama-quantize")
    message = refusal(source, "out.gguf", **MIX)
    assert ("Give --ggml" in message, "nstall " in message) == (True, False)
    streamvit.convert(source, "out.gguf", ggml=REAL.parent, **MIX)


def upgrade(path):
    """Make it another build, as a later process would find it."""
    Path("newer").write_bytes(path.read_bytes() + b"\0")
    Path("newer").replace(path)
    library._load.cache_clear()


@pytest.mark.usefixtures("small_units")
@pytest.mark.parametrize("is_upgraded", [False, True])
def test_a_run_resumes_only_with_the_same_build(source, is_upgraded):
    path = copied(REAL, "first/libggml-base.so")
    interrupt(source, "out.gguf", ggml=path, threads=1, **MIX)
    if is_upgraded:
        upgrade(path)
    else:
        path = copied(REAL, "moved/libggml-base.so")
    assert (
        bool(streamvit.convert(source, "out.gguf", ggml=path, **MIX).bytes_resumed) != is_upgraded
    )


def test_a_finished_job_outlasts_an_upgrade_and_a_worker_with_one_is_refused(source):
    path = copied(REAL, "lib/libggml-base.so")
    planned = library.find_library(path)
    write_jobs([{"source": source, "output": "out.gguf", "ggml": str(path), **MIX}])
    assert statuses(batch()) == {"out.gguf": "converted"}
    upgrade(path)
    assert statuses(batch()) == {"out.gguf": "skipped"}
    with pytest.raises(streamvit.Error, match="same llama"):
        planned.quantize(np.ones((1, 256), np.float32), BLOCK_TYPES["q4_k"])


def test_q1_0_is_read_as_ggml_reads_it():
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (6, 18), np.uint8)
    blocks[:, :2] = random.normal(size=(6, 1)).astype(np.float16).view(np.uint8)
    expected = np.empty((3, 256), np.float32)
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (blocks, expected))
    ctypes.CDLL(str(REAL)).dequantize_row_q1_0(*pointers, ctypes.c_int64(expected.size))
    written_by_the_library("in.gguf", {"w": (blocks.reshape(3, -1), GGMLQuantizationType.Q1_0)})
    np.testing.assert_array_equal(read("in.gguf", dequantize=True, dtype="fp32")["w"], expected)


def test_q2_0_has_the_values_that_ggml_0_25_gives(monkeypatch):
    monkeypatch.setitem(GGML_QUANT_SIZES, 42, (64, 18))
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0xE4, 0x1B]) + bytes(14), np.uint8)
    written_by_the_library("in.gguf", {"w": (block[None], 42)})
    [row] = read("in.gguf", dequantize=True, dtype="fp32")["w"]
    assert row.tolist() == [-0.5, 0, 0.5, 1, 1, 0.5, 0, -0.5] + [-0.5] * 56

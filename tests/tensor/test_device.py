"""The torch path: always on torch's CPU device, and on a GPU wherever there is one."""

import filecmp
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import streamvit
from bench import samples
from streamvit.engine import budget
from streamvit.errors import ExternalError, TransientError
from streamvit.jobs.convert import convert, prepare
from streamvit.options import parse_options
from streamvit.tensor import kernels
from tests.support import processes
from tests.support.checkpoints import clip, filled, llava, refusal, save
from tests.support.formats import saved

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
VIT = samples.jax_vit_shapes(samples.Stack(1, 256, 2100, 4), image=56, classes=5)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


def through_torch(device, source, output="torch.pth", **options):
    convert(source, output, replace(parse_options(options), device=device))


def assert_same_bytes(device, source, **options):
    through_torch(device, source, **options)
    streamvit.convert(source, "numpy.pth", **options)
    assert filecmp.cmp("torch.pth", "numpy.pth", shallow=False)


@pytest.mark.parametrize("new", ["float16", "bfloat16", "float32"])
def test_casts_give_numpys_bits_nans_included(device, new):
    every = torch.arange(1 << 16).to(torch.int16)
    single = torch.randint(-(2**31), 2**31, (1 << 20,), dtype=torch.int32).view(torch.float32)
    ties = (
        (every.int() << 16 | 0x8000).view(torch.float32),
        (every.int() << 16 | 0x1000).view(torch.float32),
    )
    sources = [every.view(torch.float16), every.view(torch.bfloat16), single, *ties]
    sources += [each.double() * (1 + 2**-30) for each in ties]
    holdable = [
        each[each.isinf() | ~each.float().to(getattr(torch, new)).isinf()] for each in sources
    ]
    save_file({str(number): each for number, each in enumerate(holdable)}, "in.safetensors")
    assert_same_bytes(device, "in.safetensors", dtype=new)


@pytest.mark.parametrize("slab", [1 << 18, 1 << 23])
@pytest.mark.parametrize(
    ("saver", "weights", "options"),
    [
        ("npz", filled(VIT), {"target": "mmseg"}),
        ("npz deflated", filled(VIT), {"target": "timm", "dtype": "bf16", "image_size": 112}),
        ("torch", filled(VIT, "f2"), {"target": "aitemplate", "heads": 4}),
        ("safetensors", llava(), {"target": "mindspore", "dtype": "fp16"}),
        ("safetensors", clip(), {"target": "timesformer", "frames": 3, "dtype": "fp16"}),
    ],
)
def test_models_give_numpys_bytes(device, monkeypatch, slab, saver, weights, options):
    monkeypatch.setattr(budget, "_LARGEST_SLAB", slab)
    assert_same_bytes(device, saved(saver, weights), **options)


def views():
    kinds = [torch.bool, torch.int16, torch.float32, torch.complex64, torch.complex128]
    made = {str(kind): (torch.randn(5, 6, 7) * 9).to(kind).permute(2, 0, 1)[::2] for kind in kinds}
    return made | {
        "wide": torch.randn(3).expand(4, 3),
        "none": torch.ones(0, 3),
        "one": torch.ones(()),
    }


def test_views_of_every_width(device):
    torch.save(expected := views(), "in.pth")
    assert_same_bytes(device, "in.pth", dtype="fp16")
    for name, tensor in streamvit.open("in.pth").items():
        found = tensor.torch(device)
        assert (found.device.type, found.dtype) == (device, expected[name].dtype)
        assert torch.equal(found.cpu(), expected[name])


def test_the_host_neither_casts_nor_transposes(device, monkeypatch):
    source = saved("npz", filled(VIT))
    monkeypatch.setattr(kernels, "_reaches", None)
    monkeypatch.setattr(kernels, "product", None)
    through_torch(device, source, target="mmseg", dtype="fp16")
    with pytest.raises(TypeError):
        streamvit.convert(source, "numpy.pth", target="mmseg")


def test_an_overflow_is_named(device):
    values = np.ones(3_000_000, "f4")
    values[[5, -1]] = np.inf, -123_456
    with pytest.raises(streamvit.Error, match="'w' holds -123456"):
        through_torch(device, save({"w": values}), dtype="fp16")


def tied():
    model = nn.Sequential(nn.Embedding(900, 3000), nn.Linear(3000, 900), nn.BatchNorm1d(900))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("derived", torch.ones(2), persistent=False)
    return model


def test_a_model_on_the_meta_device(device):
    expected = tied()
    torch.save(expected.state_dict(), "in.pth")
    with torch.device("meta"):
        model = tied().to(torch.bfloat16)
        report = streamvit.load_into(model, "in.pth", device=device)
    assert "'derived', which are still on the meta device" in report.notes[-1]
    assert model[1].weight is model[0].weight
    assert [each.requires_grad for each in model.parameters()] == [True, False, True, True]
    expected = expected.to(device, torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    tokens = torch.arange(4, device=device)
    assert torch.equal(model(tokens), expected(tokens))


def test_a_meta_model_stays_as_it_was_after_a_failure(device):
    model = nn.Linear(1, 1, device="meta").half()
    with pytest.raises(streamvit.Error, match="infinite"):
        streamvit.load_into(
            model, {"weight": np.ones((1, 1)), "bias": np.array([7e4])}, device=device
        )
    assert model.weight.is_meta


def test_unusual_models_and_devices():
    with torch.inference_mode():
        model = nn.Linear(1, 1, bias=False)
    streamvit.load_into(model, {"weight": np.full((1, 1), 7.0)}, device=None)
    assert model.weight.item() == 7
    model.register_buffer("weight_ids", torch.arange(4).expand(2, -1))
    with pytest.raises(streamvit.Error, match="'weight_ids' has no memory"):
        streamvit.load_into(model, model.state_dict())
    with pytest.raises(streamvit.Error, match="device 'xpu'"):
        streamvit.open({"w": np.ones(1)})["w"].torch("xpu")


def test_another_kind_of_device_gets_finished_values():
    [tensor] = streamvit.stream(save(filled({"w": (3, 4)})), dtype="fp16")
    assert tensor.torch("meta").is_meta


_STREAM = """
import sys, torch, streamvit
from streamvit.io.system import peak_memory
def load(rows):
    model = torch.nn.Linear(16384, rows, bias=False, device="meta", dtype=torch.float16)
    tensor = streamvit.open("in.npz")["weight"][:rows]
    source = {"weight": tensor.numpy()} if rows < 8192 else "in.npz"
    streamvit.load_into(model, source, device=sys.argv[1])
load(64)
before = peak_memory()
load(8192)
print((peak_memory() - before) >> 20)
"""


@pytest.mark.slow
def test_no_whole_tensor_stands_in_host_memory(device):
    samples.write_npz(Path("in.npz"), {"weight": (8192, 16384)})
    printed = subprocess.run(
        [sys.executable, "-c", _STREAM, device], check=True, capture_output=True
    )
    assert int(printed.stdout) <= 48 + (256 if device == "cpu" else 0)


@needs_cuda
def test_gpu_memory_is_bounded():
    samples.write_npz(Path("in.npz"), samples.jax_vit_shapes(samples.Stack(1, 1024, 100_000, 8)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    streamvit.convert("in.npz", "out.pth", target="timm", dtype="fp16", device="cuda", threads=16)
    assert 0 < torch.cuda.max_memory_allocated() - before <= 256 << 20


def test_refusals(monkeypatch):
    source = save(llava())
    assert "cpu, cuda or cuda:N" in refusal(source, device="gpu")
    streamvit.convert(source, "out.pth", device="CPU")
    result = processes.streamvit(
        "run", source, "o.pth", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    [message] = result.stderr.splitlines()
    assert (result.returncode, message[:30]) == (2, "error: There is no device cuda")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[torch]'" in refusal(source, device="cuda")


@pytest.mark.parametrize(
    ("said", "failure", "remedy"),
    [
        ("CUDA out of memory. Tried to allocate 2 MiB", TransientError, "Free it"),
        ("HIP out of memory. Tried to allocate 2 MiB", TransientError, "Free it"),
        ("CUDA error: no kernel image is available for execution", ExternalError, "Install"),
        ("HIP error: invalid device function", ExternalError, "Install"),
        ("CUDA error: uncorrectable ECC error encountered\nmore", ExternalError, "new process"),
    ],
)
def test_a_gpu_starts_before_the_plan_and_fails_by_kind(monkeypatch, said, failure, remedy):
    def fail(*shape, device):
        raise RuntimeError(said)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(failure, match=f"cuda:0 failed.*{remedy}") as raised:
        prepare("never-opened.pth", "out.pth", parse_options({"device": "cuda:0"}))
    assert raised.type is failure


def test_pinned_buffers_count_as_torch_rounds_them(monkeypatch):
    monkeypatch.setattr(budget.MemoryUse, "now", lambda: budget.MemoryUse(0, 0))
    for ceiling in range(8 << 20, 50 << 20, 700_000):
        chosen = budget.choose_budget(ceiling, 2, budget.MemoryUse.now(), [], pinned=True)
        rounded = 1 << (2 * chosen.slab - 1).bit_length()
        assert chosen.threads * rounded + (4 << 20) < chosen.peak <= ceiling


def test_a_dtype_that_torch_is_too_old_for(device, monkeypatch):
    scales = np.arange(6, dtype="u1").view(ml_dtypes.float8_e8m0fnu).reshape(2, 3)
    monkeypatch.delattr(torch, "float8_e8m0fnu")
    with pytest.raises(streamvit.Error, match="has no float8_e8m0fnu"):
        streamvit.open({"w": scales})["w"].torch(device)
    strided = streamvit.open({"w": scales})["w"][:, ::2]
    through_torch(device, {"w": strided}, "out.safetensors")
    assert streamvit.open("out.safetensors")["w"].numpy().tobytes() == bytes([0, 2, 3, 5])

from itertools import permutations

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import streamvit
from streamvit.tensor import kernels
from streamvit.tensor.dtypes import DType
from tests.support.checkpoints import assert_same, read, refusal, save

TARGETS = ["float16", "bfloat16", "float32"]


def assert_casts_as_torch_does(values, dtype):
    expected = values.to(getattr(torch, dtype))
    holdable = ~(values.isfinite() & expected.isinf())
    save_file({"x": values[holdable]}, "in.safetensors")
    streamvit.convert("in.safetensors", "out.safetensors", dtype=dtype)
    found, expected = load_file("out.safetensors")["x"], expected[holdable]
    assert found.dtype == expected.dtype
    assert torch.equal(found.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert torch.equal(found[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))


@pytest.mark.parametrize("dtype", TARGETS)
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_every_16_bit_value(source, dtype):
    assert_casts_as_torch_does(torch.arange(1 << 16).to(torch.int16).view(source), dtype)


@pytest.mark.parametrize("dtype", TARGETS)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_ties_subnormals_infinities_and_nans(source, dtype):
    # Every upper half, with each lower half that is at or beside a tie of either 16-bit type.
    lower = (np.arange(0, 1 << 16, 1 << 12)[:, None] + [-1, 0, 1]).ravel() % (1 << 16)
    bits = (np.arange(1 << 16)[:, None] << 16 | lower).astype(np.uint32)
    values = torch.from_numpy(bits.ravel().view(np.float32))
    if source == "float64":
        values = torch.cat([values.double() * (1 + nudge) for nudge in (0, 2**-30, 2**-24)])
    assert_casts_as_torch_does(values, dtype)


@pytest.mark.parametrize(("old", "new"), list(permutations(TARGETS, 2)))
def test_the_vector_path_alone(old, new, monkeypatch):
    """The tests above mix NaNs in, and so take the careful path for many of their values."""
    bits = torch.arange(1 << 16, dtype=torch.int32)
    if old == "float32":
        lower = (torch.arange(0, 1 << 16, 1 << 12)[:, None] + torch.tensor([-1, 0, 1])) % (1 << 16)
        bits = (bits[:, None] << 16 | lower.ravel().int()).ravel()
    values = (bits if old == "float32" else bits.short()).view(getattr(torch, old))
    values = values[values.double().abs() < 0.99 * torch.finfo(getattr(torch, new)).max]
    assert kernels._vectors_are_exact(DType(old), DType(new))
    monkeypatch.setattr(kernels, "_cast_with_care", None)
    assert_casts_as_torch_does(values, new)


def test_a_processor_whose_instructions_are_not_exact(monkeypatch):
    def flushing(bits, old, out, new):
        by_vectors(bits, old, out, new)
        out[out & 0x7F80 == 0] &= 0x8000

    by_vectors = kernels._cast_by_vectors
    monkeypatch.setattr(kernels, "_cast_by_vectors", flushing)
    monkeypatch.setattr(kernels, "_vectors_are_exact", kernels._vectors_are_exact.__wrapped__)
    assert_casts_as_torch_does(torch.tensor([1e-39, 1.0]), "bfloat16")


def test_an_overflow_names_the_largest_value_of_all_its_slabs():
    values = np.ones(9_000_000, np.float32)
    values[[1, 2, 5_000_000, -1]] = [70_000, np.inf, -123_456, 80_000]
    message = refusal(save({"fine": values[:1], "large": values}), dtype="fp16")
    assert "'large' holds -123456," in message
    assert "bfloat16" in message
    with pytest.raises(streamvit.Error, match="-123456"):
        read("in.safetensors", dtype="fp16")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.tensor(65520.0), "float16"),
        (torch.tensor(-1e30, dtype=torch.bfloat16), "float16"),
        (torch.tensor(3.4e38), "bfloat16"),
        (torch.tensor(1e300, dtype=torch.float64), "float32"),
    ],
)
def test_every_narrowing_can_overflow(value, dtype):
    save_file({"x": value}, "in.safetensors")
    assert f"infinite in {dtype}" in refusal("in.safetensors", dtype=dtype)


def test_only_floats_are_cast():
    others = {"steps": np.array([1 << 40]), "mask": np.array([True]), "z": np.ones(2, "complex64")}
    report = streamvit.convert(save(others | {"x": np.ones(2)}), "out.npz", dtype="FP16")
    assert_same(dict(np.load("out.npz")), others | {"x": np.ones(2, "float16")})
    assert report.cast == 1


def test_float8_is_not_cast_without_its_scale():
    save_file({"w": torch.ones(2).to(torch.float8_e4m3fn)}, "in.safetensors")
    assert "quantized" in refusal("in.safetensors", dtype="bf16")

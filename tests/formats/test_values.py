"""Views, subclasses and unusual dtypes give their values, or are refused by name."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import streamvit
from tests.support.checkpoints import assert_same, read, refusal
from tests.support.formats import CANNOT_SAVE_EMPTY, LOADERS, SAVERS, saved
from tests.support.frameworks import TORCH_FORMS, arrays, load_in_torch, torch_saved

pytestmark = pytest.mark.slow

ONES = np.ones(8, np.float32)


@pytest.mark.parametrize("form", [*TORCH_FORMS, "torchscript", "distributed"])
def test_torchs_views_give_their_logical_values(form):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    state = {
        "whole": base,
        "first half": base[0],
        "second half": base[1],
        "transposed": base[0, 0].T,
        "stepped": base[:, ::2, 1:, 1::3],
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "expanded": base[0, 0, 0].expand(3, 5),
        "overlapping": base.flatten().unfold(0, 4, 1),
    }
    source = torch_saved(form, state) if form in TORCH_FORMS else saved(form, state)
    streamvit.convert(source, "out.npz")
    assert_same(dict(np.load("out.npz")), arrays(state))


@pytest.mark.parametrize(
    "saver", [name for name in SAVERS if name.startswith(("npz", "pickle", "flax", "orbax"))]
)
def test_numpys_views_give_their_logical_values(saver):
    values = np.arange(24_000.0).reshape(20, 30, 40)
    weights = {
        "fortran": np.asfortranarray(values),
        "permuted": values.transpose(1, 2, 0),
        "stepped": values[::2, 1:, ::3],
        "reversed": values[::-1],
        "first half": values[:10],
        "second half": values[10:],
    }
    if saver.startswith(("npz", "pickle")):  # The others record no byte order.
        weights["big"] = values.astype(">f4").T
        weights["big complex"] = (values[0] * (1 + 2j)).astype(">c8")
        weights["scalar"] = np.float32(3)
    streamvit.convert(saved(saver, weights), "out.safetensors")
    native = {k: np.asarray(v, v.dtype.newbyteorder("=")) for k, v in weights.items()}
    assert_same(LOADERS["safetensors"][1]("out.safetensors"), native)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_every_way_to_rebuild_a_dense_tensor_is_read_lazily(form):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    noted = nn.Parameter(base[0].clone())
    noted.note = "state"
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    state = {
        "parameter": nn.Parameter(base * 2),
        "parameter with state": noted,
        "buffer": nn.Buffer(base * 3),
        "subclass": base.as_subclass(Tagged),
        "without a storage class": base.to(torch.uint16),
        "conjugate": numbers.conj(),
        "negative": numbers.clone().conj().imag,
        "negative integers": torch._neg_view(torch.arange(3)),
    }
    source = torch_saved(form, state)
    assert_same(read(source), arrays(state))

    handles = streamvit.open(source)
    source.unlink()
    for handle in handles.values():
        with pytest.raises(streamvit.Error, match="No such file"):
            handle.numpy()


@pytest.mark.parametrize("form", TORCH_FORMS)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "meta device"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.ones(2).untyped_storage(), "bare storage"),
        (lambda: np.array([{}]), "'|O"),
        (lambda: np.ma.array([1.0]), "plain NumPy array"),
    ],
)
def test_a_tensor_that_cannot_be_decoded_is_never_omitted(form, make, cause):
    message = refusal(torch_saved(form, {"fine": torch.ones(1), "odd": make()}))
    assert "'odd'" in message
    assert cause in message


UNUSUAL = {
    "huge": np.array([1e30, -1e-30], ml_dtypes.bfloat16),
    "steps": np.array([(1 << 62) + 1]),
    "mask": np.array([[True, False]]),
    "scalar": np.array(2.5, np.float32),
    "integer scalar": np.array(7),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_dtypes_and_bits_stay_unless_a_cast_is_asked_for(saver):
    empty = {} if saver in CANNOT_SAVE_EMPTY else {"empty": np.zeros((0, 3), np.float32)}
    source = saved(saver, UNUSUAL | empty)
    streamvit.convert(source, "out.pth")
    assert_same(load_in_torch("out.pth"), UNUSUAL | empty)
    widened = {"huge": UNUSUAL["huge"].astype(np.float32)}
    assert_same(read(source, dtype="fp32"), UNUSUAL | empty | widened)


@pytest.mark.parametrize(
    ("value", "output", "cause"),
    [
        (np.ones(2, ml_dtypes.float8_e5m2), "out.ckpt", "safetensors, torch"),
        (np.ones(2, ml_dtypes.float8_e5m2), "out.npz", "safetensors, torch"),
        (np.ones(2, np.complex64), "out.ckpt", "complex64"),
        (np.ones(2, np.complex128), "out.safetensors", "complex128"),
        (np.zeros(0), "out.ckpt", "as a scalar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_cannot_hold_a_tensor_says_so(value, output, cause):
    message = refusal(saved("torch", {"odd": value}), output)
    assert "'odd'" in message
    assert cause in message


@pytest.mark.parametrize("saver", SAVERS)
def test_an_overflow_names_the_tensor_and_its_largest_value(saver):
    source = saved(saver, {"fine": ONES, "large": np.array([1, 70_000], np.float32)})
    message = refusal(source, dtype="fp16")
    assert "'large' holds 70000," in message
    assert "--dtype bfloat16" in message

"""Each kernel gives NumPy's bits in torch: on its CPU device, and on a GPU where there is one."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import streamvit
from streamvit.jobs.convert import convert
from streamvit.options import parse_options
from streamvit.quantization import finite, mlx, unpacking
from streamvit.quantization.ggml import blocks
from streamvit.tensor import Tensor, computed, low_rank
from streamvit.tensor.arrays import Joined, as_type
from streamvit.tensor.block_types import BLOCK_TYPES
from streamvit.tensor.dtypes import DType
from streamvit.tensor.in_memory import held
from tests.support.checkpoints import save

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def integers(dtype, *shape, below=256):
    return np.random.default_rng(shape).integers(below, size=shape).astype(dtype)


def tensor_of(array):
    return Tensor("weight", array, ("weight",))


def assert_same_bits(array, device, *, on_the_device=True):
    expected = tensor_of(array).numpy().tobytes()
    with pytest.MonkeyPatch.context() as patch:
        if on_the_device:
            patch.setattr(computed, "NUMPY", None)
        found = tensor_of(array).torch(device)
    assert found.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() == expected


def merged(rows=70, columns=128, rank=5):
    factors = held(normal(rows, rank)), held(normal(rank, columns))
    return low_rank.with_product(held(normal(rows, columns)), *factors, 0.3)


def hard_to_round(dtype="f4"):
    """With ties, zeros of both signs, groups of one sign, and subnormal values."""
    values = normal(12, 256)
    values[0], values[1], values[2], values[3] = 0, -0.0, abs(values[2]), -abs(values[3])
    values[4], values[5] = np.arange(256) % 32 / 2 - 7.5, np.resize([-127, 127, 0.5, -2.5], 256)
    values[6:9] *= np.array([[1e-7], [1e-37], [1e-42]], "f4")
    return held(values.astype(dtype))


@pytest.mark.parametrize("sizes", [(70, 128, 5), (1, 9, 1), (161, 4097, 16), (300, 1100, 130)])
def test_adapters(device, sizes):
    array = merged(*sizes)
    assert_same_bits(as_type(array, DType.BFLOAT16), device)
    rows = low_rank.with_lengths(array, held(normal(sizes[0])), of_columns=False)
    columns = low_rank.with_lengths(array, held(normal(sizes[1])), of_columns=True)
    assert_same_bits(rows, device)
    assert_same_bits(columns, device)  # NumPy has summed the columns, and they are kept.


def test_views_of_a_result(device):
    array = merged()
    interleaved = array.reshape((5, 2, 7, 128)).permute((0, 2, 1, 3)).reshape((70, 128))
    for view in (
        array.permute((1, 0)).crop((range(3, 90), range(33, 69))),
        array.crop((range(70), range(1, 128, 2))),
        array.crop((range(0), range(128))),
        Joined((held(normal(3, 128)), interleaved), 0),
    ):
        assert_same_bits(view, device)
    assert_same_bits(array.crop((range(0, 70, 30), range(128))), device, on_the_device=False)


def test_a_nan_is_the_hosts(device, monkeypatch):
    values = np.array([[0xFFC0_1234, 0x7F80_0000, 0x3F80_0000]], "u4").view("f4")
    array = unpacking.by_blocks(held(values), "multiply", held(np.zeros((1, 1), "f4")), (1, 3))
    multiply = torch.multiply

    def as_on_a_gpu(*operands, out):
        multiply(*operands, out=out).view(torch.int32)[out.isnan()] = 0x7FFF_FFFF

    monkeypatch.setattr(torch, "multiply", as_on_a_gpu)
    assert_same_bits(array, device, on_the_device=False)


@pytest.mark.parametrize("bits", range(1, 9))
def test_unpacking(device, bits):
    words = held(integers("u4", 24, 24, below=1 << 32))
    for axis in range(2):
        assert_same_bits(unpacking.unpacked(words, axis, bits, 93), device)
    assert_same_bits(unpacking.unpacked(words, 1, bits, 96, (0, 4, 1, 5, 2, 6, 3, 7)), device)


@pytest.mark.parametrize("operator", ["add", "subtract", "multiply", "divide"])
def test_dequantizing(device, operator):
    for dtype in ("i1", "u1", ml_dtypes.float8_e4m3fn):
        values = unpacking.as_floats(held((integers("u1", 50, 70) & 0xFE).view(dtype)))
        scaled = unpacking.by_blocks(values, operator, held(normal(4, 3)), (16, 32))
        assert_same_bits(scaled.crop((range(5, 50), range(31, 70))), device)


def test_a_table_of_rows(device):
    table = held(normal(6, 9))
    assert_same_bits(unpacking.looked_up(table, held(integers("i4", 300, below=6))), device)
    for code in (6, -1):
        array = unpacking.looked_up(table, held(np.array([code], "i4")), "g_idx")
        with pytest.raises(streamvit.Error, match="'g_idx' has a number outside 0 to 5"):
            tensor_of(array).torch(device)


@pytest.mark.parametrize("name", blocks.OWN_TYPES)
def test_ggml(device, name):
    for array in (hard_to_round(), hard_to_round(ml_dtypes.bfloat16), merged(300, 1024)):
        quantized = blocks.quantized(finite.checked(tensor_of(array)), BLOCK_TYPES[name], None)
        assert_same_bits(quantized.array, device)
        assert_same_bits(blocks.dequantized(quantized).array, device)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ml_dtypes.bfloat16])
def test_mlx(device, bits, dtype):
    for each in mlx.quantized(tensor_of(hard_to_round(dtype)), bits):
        assert_same_bits(each.array, device)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_what_cannot_be_quantized_is_refused(device, value):
    values = normal(2, 64)
    values[1, 40] = value
    tensor = tensor_of(held(values))
    made = [blocks.quantized(tensor, BLOCK_TYPES[name], None) for name in blocks.OWN_TYPES]
    for each in (*made, *mlx.quantized(tensor, 4), finite.checked(tensor)):
        with pytest.raises(streamvit.Error, match="NaN or an infinity"):
            each.torch(device)


def test_a_run_on_a_device_writes_the_same_file(device, monkeypatch):
    array = merged(700, 2048, 16)
    quantized = blocks.quantized(tensor_of(array), BLOCK_TYPES["q8_0"], None)
    stored = streamvit.open(save({"codes": integers("u1", 900, 1024)}))["codes"].array
    source = {
        "merged": tensor_of(array.permute((1, 0))),
        "reshaped": tensor_of(array.reshape((1400, 1024))),
        "quantized": tensor_of(quantized.array),
        "unpacked": tensor_of(unpacking.as_floats(unpacking.unpacked(stored, 1, 4, 2048))),
    }
    streamvit.convert(source, "numpy.safetensors")
    monkeypatch.setattr(computed, "NUMPY", None)
    convert(source, "torch.safetensors", replace(parse_options({}), device=device))
    with open("numpy.safetensors", "rb") as expected, open("torch.safetensors", "rb") as found:
        assert found.read() == expected.read()

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import streamvit
from tests.support.models import randomised, saved


def network(seed=0):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Linear(1200, 1000))
    model[1].num_batches_tracked += seed
    return randomised(model, seed)


def assert_equal(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("source", ["file", "deflated", "mapping"])
def test_values_arrive_in_place_and_in_the_models_dtype(source, dtype):
    state = network(1).state_dict()
    np.savez_compressed("in.npz", **state)
    model = network().to(dtype, memory_format=torch.channels_last).requires_grad_(True)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    sources = {"file": saved(network(1)), "deflated": "in.npz", "mapping": state}
    report = streamvit.load_into(model, sources[source])
    assert_equal(model, network(1).to(dtype))
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    assert (report.missing_keys, report.unexpected_keys) == ([], [])


def test_strict_by_default():
    model = network()
    with pytest.raises(streamvit.Error, match=r"lacks '2.weight'.*no place for '3.weight'"):
        streamvit.load_into(model, saved(network(1)), rename="2.=3.")
    assert_equal(model, network())

    report = streamvit.load_into(model, "in.pth", rename="2.w=3.w", strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["2.weight"], ["3.weight"])
    assert torch.equal(model[2].bias, network(1)[2].bias)
    assert torch.equal(model[2].weight, network()[2].weight)


def test_one_name_of_a_tied_parameter_is_enough():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    streamvit.load_into(model, {"0.weight": np.ones((5, 3), "f4")})
    assert model[1].weight.sum() == 15


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"2.bias": torch.ones(7)}, r"\[7\] from the source"),
        ({"2.bias": torch.ones(1000).int()}, "int32"),
    ],
)
def test_a_misfit_loads_nothing(change, cause):
    model = network()
    with pytest.raises(streamvit.Error, match=cause):
        streamvit.load_into(model, network(1).state_dict() | change, strict=False)
    assert_equal(model, network())


def test_a_damaged_file_loads_nothing():
    content = bytearray(Path(saved(network(1))).read_bytes())
    content[len(content) // 2] ^= 1
    Path("in.pth").write_bytes(content)
    model = network()
    with pytest.raises(streamvit.Error, match="checksum"):
        streamvit.load_into(model, "in.pth")
    assert_equal(model, network())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.Linear(1, 1, bias=False).half(), "70000.*wider dtype"),
        (nn.LazyLinear(1), "lazy"),
        ({}, "takes a torch module"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(streamvit.Error, match=cause):
        streamvit.load_into(model, {"weight": torch.full((1, 1), 7e4)})


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_subclass_is_refused_before_the_first_copy(device):
    class Packed(nn.Parameter):
        pass

    model = network()
    model[2].bias = Packed(model[2].bias.data.to(device))
    with pytest.raises(streamvit.Error, match=r"'2\.bias' is a Packed"):
        streamvit.load_into(model, network(1).state_dict())
    assert_equal(model[:2], network()[:2])


@pytest.mark.slow
def test_real_ranks_each_fill_their_own_shards():
    script = Path(__file__).parents[1] / "support" / "sharded_loading.py"
    subprocess.run([sys.executable, "-P", script], check=True, timeout=300)

"""The table of schemes: what tells each, and that a new one needs nothing but its entries."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import streamvit
from streamvit.quantization import Scheme, by_ending, recognition, registry
from streamvit.targets import plain
from streamvit.targets.registry import TARGETS
from streamvit.tensor.arrays import as_type
from streamvit.tensor.dtypes import DType


def test_every_choice_of_quantize_is_one_targets():
    offered = [each for target in TARGETS.values() for each in target.schemes.items()]
    assert offered == [*registry.WRITTEN.items()]
    assert {name: scheme.bits for name, scheme in offered} == {
        name: int(name[1]) for name, _ in offered
    }


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"qweight": "i4", "scales": "f2"}, "AWQ or GPTQ"),
        ({"qweight": "i4", "scales": "f2", "g_idx": "i4"}, "GPTQ"),
        ({"weight_packed": "i4", "weight_scale": "f2", "weight_g_idx": "i4"}, "compressed-tensors"),
        ({"down_proj_blocks": "u1", "down_proj_scales": "u1"}, "MXFP4"),
        ({"W_q": "u1", "scale": "f2"}, "HQQ"),
        ({"weight": "u4", "scales": "f2"}, "scaled integers"),
        ({"weight": "f2", "weight_scale": "f2", "scales": "f2", "absmax": "f2"}, None),
    ],
    ids=str,
)
def test_a_layer_is_told_by_its_tensors_alone(members, said):
    layer = {f"layer.{name}": np.ones((2, 2), dtype) for name, dtype in members.items()}
    summary = recognition.summary_of(streamvit.open(layer).values())
    assert summary == (said and f"quantized weights ({said})")


def test_a_new_scheme_needs_only_the_registry_and_its_target(monkeypatch):
    def halve(tensors, job):
        for each in tensors:
            yield (
                replace(each, array=as_type(each.array, DType.FLOAT16)) if job.wants(each) else each
            )

    scheme = Scheme("halves", by_ending("halved"), quantize=halve)
    monkeypatch.setitem(registry.WRITTEN, "halves", scheme)
    target = replace(
        plain.TARGET, schemes={"halves": scheme}, takes_quantized=lambda each: len(each.shape) > 1
    )
    monkeypatch.setattr(plain, "TARGET", target)
    source = {"weight": np.ones((2, 2), "f4"), "bias": np.ones(2, "f4")}
    streamvit.convert(source, "out.safetensors", quantize="halves")
    dtypes = {name: each.dtype.name for name, each in load_file("out.safetensors").items()}
    assert dtypes == {"weight": "float16", "bias": "float32"}

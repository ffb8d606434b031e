import einops
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamvit
from streamvit import stages
from streamvit.dialects import patterns
from streamvit.dialects.catalogue import build_dialect, dialects
from streamvit.dialects.layout import Layout
from tests.support.checkpoints import filled, save

TABLES = [table for dialect in dialects().values() for table in dialect.tables.values()]


@pytest.mark.parametrize("table", TABLES, ids=str)
@given(index=st.integers(0, 999_999))
def test_every_rule_runs_both_ways(table, index):
    for rule in table.rules:
        number = index if patterns.INDEX in rule.pattern else None
        assert table.by_name.find(patterns.spell(rule.pattern, index)) == (rule, number)
        for name, slot in zip(rule.canonical_names(index), rule.slots, strict=True):
            assert table.by_canonical_name.find(name) == ((rule, slot), number)


@pytest.mark.parametrize(
    "name", ["layers.01.ln1.bias", "layers.٣.ln1.bias", "ln1xbias", "ln1.bias\n"]
)
def test_a_near_miss_is_no_match(name):
    assert dialects()["mmseg"].tables["vit"].by_name.find(name) is None


@pytest.mark.parametrize(
    ("pattern", "rule", "cause"),
    [
        ("a", "nowhere", "not a canonical tensor"),
        ("a.{x,y,z}", "norm.{weight,bias}", "same length"),
        ("a", "block.{i}.q.bias", "written back"),
        ("a.*", "norm.bias", "written back"),
        ("a", {"is": "norm.bias", "optinal": True}, "optinal"),
        ("a", {"is": "norm.bias", "layout": "a b -> a"}, "each axis once"),
        ("a", {"is": "norm.bias", "layout": "(a b -> a b"}, "not of the form"),
    ],
)
def test_a_mistake_is_reported_with_its_rule(pattern, rule, cause):
    with pytest.raises(streamvit.Error, match=cause) as caught:
        build_dialect("mine", {"mine": {"models": {"vit": {"tensors": {pattern: rule}}}}})
    assert repr(pattern) in str(caught.value)


def draw_side(data, names):
    axes = []
    for name in data.draw(st.permutations(names)):
        if axes and axes[-1] and data.draw(st.booleans()):
            axes[-1].append(name)
        else:
            axes += [[name]] + [[] for _ in range(data.draw(st.integers(0, 1)))]
    return axes


@given(st.dictionaries(st.sampled_from("abcde"), st.integers(1, 4), min_size=1), st.data())
def test_a_layout_agrees_with_einops_and_reverses(sizes, data):
    sides = [draw_side(data, list(sizes)) for _ in range(2)]
    text = " -> ".join(
        " ".join(f"({' '.join(axis)})" if axis else "1" for axis in side) for side in sides
    )
    shape = [int(np.prod([sizes[name] for name in axis])) for axis in sides[0]]
    weights = filled({"x": shape})
    layout = Layout.parse(text)
    result = layout.apply(streamvit.open(save(weights))["x"], sizes)
    expected = einops.rearrange(weights["x"], text, **sizes)
    np.testing.assert_array_equal(result.numpy(), expected, strict=True)
    back = layout.reverse().apply(result, sizes)
    np.testing.assert_array_equal(back.numpy(), weights["x"], strict=True)


def test_fuse_holds_back_only_open_groups():
    weights = filled(dict.fromkeys("qkvx", (2, 3)))
    tensors = streamvit.open(save(weights))
    places = {"v": ("qkv", 2, 3), "x": ("y", 0, 1), "q": ("qkv", 0, 3), "k": ("qkv", 1, 3)}
    members = [stages.Member(tensors[name], *place) for name, place in places.items()]
    arriving = iter(members)
    assert next(stages.fuse(arriving)).name == "y"
    assert next(arriving) is members[2]

    _, fused = stages.fuse(members)
    np.testing.assert_array_equal(fused.numpy(), np.vstack([weights[name] for name in "qkv"]))
    with pytest.raises(streamvit.Error, match="only part of 'qkv'"):
        list(stages.fuse(members[:-1]))

import einops
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamvit
from streamvit.dialects.catalogue import built_in, built_in_library
from streamvit.dialects.layout import Layout
from streamvit.dialects.syntax import check_syntax
from streamvit.models import patterns
from streamvit.tensor import stages
from tests.support.checkpoints import filled, save

TABLES = [table for dialect in built_in().values() for table in dialect.tables]


@pytest.mark.parametrize("table", TABLES, ids=str)
@settings(max_examples=5)
@given(index=st.integers(0, 999_999))
def test_every_spelling_finds_its_rule(table, index):
    for rule in table.rules:
        numbers = {
            letter: index // (1 + ord(letter) % 2) for letter in patterns.letters(rule.pattern)
        }
        for spelling in patterns.spellings(rule.pattern):
            found, place = table.by_name.find(patterns.spell(spelling, numbers))
            is_overridden = table.dialect == "mlx" and found.layout and found.slots == rule.slots
            assert found == rule or is_overridden
            assert place == numbers


@pytest.mark.parametrize("name", built_in())
def test_the_built_in_files_keep_to_the_syntax(name):
    check_syntax(built_in_library().documents[name])
    with pytest.raises(streamvit.Error, match="perhaps for 'summary'"):
        check_syntax({**built_in_library().documents[name], "sumary": ""})


@pytest.mark.parametrize(
    "name", ["layers.01.ln1.bias", "layers.٣.ln1.bias", "ln1xbias", "ln1.bias\n"]
)
def test_a_near_miss_is_no_match(name):
    assert built_in()["mmseg"].tables[0].by_name.find(name) is None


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
    assert next(stages.gather(arriving))[0] == "y"
    assert next(arriving) is members[2]

    _, group = stages.gather(members)
    fused = stages.join(*group)
    np.testing.assert_array_equal(fused.numpy(), np.vstack([weights[name] for name in "qkv"]))
    with pytest.raises(streamvit.Error, match="only part of 'qkv'"):
        list(stages.gather(members[:-1]))

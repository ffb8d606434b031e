import numpy as np
import pytest

import streamvit
from tests.support.checkpoints import (
    assert_same,
    filled,
    in_layout,
    llava,
    read,
    refusal,
    save,
    timm_vit,
    within,
    without,
)

WEIGHTS = filled(dict.fromkeys(["a.b.a", "a.c", "d[0]"], (2,)))


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"rename": "a=x"}, ["x.b.a", "x.c", "d[0]"]),
        ({"rename": ["a.=", "c=e"]}, ["b.a", "e", "d[0]"]),
        ({"rename": {"": "m."}}, ["m.a.b.a", "m.a.c", "m.d[0]"]),
        ({"rename": "a.*.*=*/*"}, ["b/a", "a.c", "d[0]"]),
        ({"rename": "*[0]=*"}, ["a.b.a", "a.c", "d"]),
        ({"only": "a.*", "drop": "*.c", "rename": "a.b=z"}, ["z.a", None, None]),
        ({"only": ["a.c", "d*"]}, [None, "a.c", "d[0]"]),
    ],
    ids=str,
)
def test_edits_to_names(options, names):
    report = streamvit.convert(save(WEIGHTS), "out.npz", **options)
    fates = dict(zip(WEIGHTS, names, strict=True))
    assert_same(dict(np.load("out.npz")), {new: WEIGHTS[old] for old, new in fates.items() if new})
    assert set(report.dropped) == {old for old, new in fates.items() if not new}


def test_edits_come_before_recognition():
    weights = {name.replace("blocks", "stages"): value for name, value in timm_vit().items()}
    result = read(weights, target="timm", rename="stages=blocks", drop="head.*")
    assert_same(result, without(timm_vit(), "head."))


def test_only_takes_the_parts_of_a_llava():
    tower = read(llava(), target="hf", only="vision_tower.*")
    assert_same(tower, within("vision_tower.", llava()))
    assert "norm_pre.bias" in read(llava(), target="timm", only="vision_tower.*")
    assert_same(
        read(llava(), target="hf", only="language_model.*"), within("language_model.", llava())
    )

    rest = without(llava(), "vision_tower")
    assert_same(read(in_layout(rest, "original"), target="hf", only="*"), rest)


def test_a_dropped_head_is_not_taken_to_be_tied():
    assert "lacks 'language_model.lm_head" in refusal(save(llava()), target="hf", drop="*lm_head*")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"only": "a"}, "--only 'a' matches none"),
        ({"drop": "b*"}, "--drop 'b*' matches none"),
        ({"drop": "*"}, "no tensor to write"),
        ({"rename": "z=y"}, "--rename 'z' matches none"),
        ({"rename": "a.c=d[0]"}, "would both become"),
        ({"rename": "a.c="}, "no name"),
        ({"rename": "a*=**"}, "more *"),
        ({"rename": "a"}, "with = between"),
    ],
)
def test_refusals(options, cause):
    assert cause in refusal(save(WEIGHTS), **options)

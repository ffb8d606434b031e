"""Every doubt can be accepted, has a test that does so, and stands in the manual."""

import re
from pathlib import Path

import pytest
import torch

import streamvit
from tests.support.checkpoints import llava, save, timm_vit, without
from tests.support.doubts import accepting

ROOT = Path(__file__).parents[1]


def found_in(folder, pattern):
    paths = (path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".toml"))
    return {name for path in paths for name in re.findall(pattern, path.read_text())}


def test_each_doubt_is_followed_by_a_test_and_listed_in_the_manual():
    names = found_in("streamvit", r'doubt(?:\(\s*| = )"([\w-]+)"')
    assert len(names) > 5
    assert names == found_in("tests", r'accepting\(\s*"([\w-]+)"')
    table = (
        (ROOT / "docs/settings.md").read_text().partition("| doubt | what")[2].partition("\n\n")[0]
    )
    assert names == set(re.findall(r"^\| `([\w-]+)`", table, re.M))


@pytest.fixture
def headless():
    return save(without(llava(), "lm_head"))


def test_accepting_one_doubt_leaves_the_others(headless):
    options = {"target": "hf", "heads": "2,language=2"}
    with pytest.raises(streamvit.Error, match="--accept missing-head --accept unstated-settings"):
        streamvit.convert(headless, "out/", **options)
    message, _ = accepting("missing-head", headless, accept=["unstated-settings"], **options)
    assert "unstated-settings" not in message


def test_the_python_functions_refuse_a_doubt_too(headless):
    with pytest.raises(streamvit.Error, match="--accept missing-head"):
        streamvit.stream(headless, target="hf")
    with pytest.raises(streamvit.Error, match="--accept missing-head"):
        streamvit.load_into(torch.nn.Module(), headless, target="hf", strict=False)


def test_strict_passes_a_doubt_that_is_accepted_and_not_an_accept_that_is_idle(headless):
    options = {"part": "language", "accept": "missing-head", "strict": True}
    assert streamvit.convert(headless, "out.pth", **options).warnings
    with pytest.raises(streamvit.Error, match="--accept missing-head does nothing"):
        streamvit.convert(save(timm_vit()), "vit.pth", accept="missing-head", strict=True)

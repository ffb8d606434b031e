"""The fuzzers' targets still work. `make fuzz` runs them under atheris."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import streamvit
from fuzz import bundles, mutations
from fuzz.seeds import seeds
from fuzz.targets import TARGETS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_takes_its_seeds_and_refuses_changes_to_each(target, tmp_path_factory):
    reasons = set()
    for seed in seeds(target):
        TARGETS[target](seed, tmp_path_factory.mktemp("seed"))
        refusals = []
        for number in range(1, 10):  # Never an empty input, which no parser would see.
            changed = mutations.swapped(seed, number) or seed[: len(seed) * number // 10]
            try:
                TARGETS[target](changed, tmp_path_factory.mktemp("changed"))
            except streamvit.Error as error:
                refusals.append(re.sub(r"[\d,]+", "", str(error)))
        assert refusals, seed
        reasons.update(refusals)
    assert len(reasons) > 1


def test_a_bundle_names_nothing_outside_its_folder():
    files = {"a/.zarray": b"\n", "../a": b"", "/a": b"", "a/../../b": b"", "..": b""}
    assert bundles.unpack(bundles.pack(files)) == {"a/.zarray": b"\n"}


def test_the_targets_import_no_framework():
    script = "import sys, fuzz.targets; print(*sys.modules)"
    root = Path(__file__).parent.parent
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).split()
    assert not {"torch", "jax", "mindspore"} & set(modules)

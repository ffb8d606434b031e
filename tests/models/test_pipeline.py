import json
from itertools import accumulate, combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import streamvit
from streamvit.models.pipeline import balance
from tests.support.checkpoints import assert_same, clip, llava, read, refusal, save, timm_vit, under
from tests.support.targets import TARGETS_OF_TOWERS


def stages():
    return [load_file(path) for path in sorted(Path("out").glob("*.safetensors"))]


def device_map():
    return json.loads(Path("out/device_map.json").read_text())


@pytest.mark.parametrize("target", [None, "mae"])
def test_one_shard_for_each_stage(target):
    streamvit.convert(save(timm_vit(12)), "out/", target=target, pipeline="1,4,3,4")
    places = {"cls_token": 0, "pos_embed": 0, "patch_embed": 0, "norm": 3, "head": 3}
    places |= {f"blocks.{block}": int(stage) for block, stage in enumerate("011112223333")}
    assert device_map() == places
    for number, stage in enumerate(stages()):
        modules = tuple(f"{module}." for module in places if places[module] == number)
        expected = {
            name: each for name, each in timm_vit(12).items() if f"{name}.".startswith(modules)
        }
        assert_same(stage, expected)
    assert_same(read("out"), timm_vit(12))


@pytest.mark.parametrize("target", TARGETS_OF_TOWERS)
def test_every_dialect(target):
    weights = clip(4) if "clip" in target else timm_vit(4)
    heads = None if target == "openai-clip" else 3  # Its heads are always 64 wide.
    options = {"target": target, "heads": heads, "accept": "unstated-settings"}
    streamvit.convert(save(weights), "out/", **options, pipeline=[1, 1, 1, 1])
    first, second, third, last = stages()
    assert len(second) == len(third) in (12, 16)
    assert any(value.ndim == 4 for value in first.values())  # The patch kernel.
    assert len(first) - len(second) == (5 if "clip" in target else 4)
    assert len(last) > len(second)
    for number, stage in enumerate([first, second, third, last]):
        for name in stage:
            owners = [key for key in device_map() if f"{name}.".startswith((f"{key}.", f"{key}/"))]
            assert [device_map()[key] for key in owners] == [number]


def test_llava_divides_its_language_model_and_buffers_stay_with_their_block():
    buffer = {"language_model.model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2)}
    streamvit.convert(save(llava() | buffer), "out/", pipeline="auto:2")
    assert device_map() == {
        "vision_tower": 0,
        "multi_modal_projector": 0,
        "language_model.model.embed_tokens": 0,
        "language_model.model.layers.0": 0,
        "language_model.model.layers.1": 1,
        "language_model.model.norm": 1,
        "language_model.lm_head": 1,
    }


def test_auto_counts_the_ends_too():
    weights = under("module.", timm_vit(6, head__weight=(250, 12), head__bias=(250,)))
    report = streamvit.convert(save(weights), "out/", pipeline="AUTO:2")
    assert "The stages have 4, 2 blocks." in report.notes


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.data())
def test_balance_is_the_best_there_is(sizes, data):
    count = data.draw(st.integers(1, len(sizes)))

    def largest(ends):
        return max(sum(sizes[start:stop]) for start, stop in pairwise([0, *ends]))

    lengths = list(balance(sizes, count))
    assert (len(lengths), sum(lengths), min(lengths) > 0) == (count, len(sizes), True)
    cuts = combinations(range(1, len(sizes)), count - 1)
    assert largest(accumulate(lengths)) == min(largest([*each, len(sizes)]) for each in cuts)


def test_a_stale_device_map_goes_with_its_shards():
    streamvit.convert(save(timm_vit()), "out/", pipeline="1,1")
    streamvit.convert("in.safetensors", "out/", overwrite=True)
    assert not Path("out/device_map.json").exists()


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("out/", {"pipeline": "1,2"}, "adds up to 3 blocks, and the model has 4"),
        ("out/", {"pipeline": "3,3"}, "adds up to 6"),
        ("out/", {"pipeline": "4,0"}, "from 1"),
        ("out/", {"pipeline": "auto:5"}, "too few"),
        ("out/", {"pipeline": "auto"}, "auto:4"),
        ("out.pth", {"pipeline": "2,2"}, "--pipeline is for folders"),
        ("out/", {"pipeline": "2,2", "format": "orbax"}, "Leave --pipeline out"),
        ("out/", {"pipeline": "2,2", "max_shard_size": "1GB"}, "one shard for each stage"),
    ],
)
def test_refusals(output, options, cause):
    assert cause in refusal(save(timm_vit(4)), output, **options)

import numpy as np
import pytest

import streamvit
from tests.support.checkpoints import (
    assert_same,
    clip,
    filled,
    llava,
    read,
    refusal,
    save,
    timm_vit,
    under,
    within,
    without,
)
from tests.support.targets import TARGETS_OF_TOWERS


@pytest.mark.parametrize("dialect", TARGETS_OF_TOWERS)
def test_each_dialect_is_recognised_from_its_names(dialect):
    model = clip() if dialect in ("open-clip", "openai-clip", "timesformer") else timm_vit()
    heads = None if dialect == "openai-clip" else 3  # Its heads are always 64 wide.
    options = {"target": dialect, "heads": heads, "accept": "unstated-settings"}
    report = streamvit.convert(save(read(model, **options)), "out.npz", **options)
    assert report.source_dialect == {"mae": "timm", "openai-clip": "open-clip"}.get(
        dialect, dialect
    )
    assert report.unchanged == report.tensors_read


@pytest.mark.parametrize("prefix", ["", "params/img/", "opt/target/"])
def test_big_visions_stacked_blocks(prefix):
    apart = read(timm_vit(3), target="big-vision", heads=3)
    stacked = without(apart, "encoderblock_") | {
        name.replace("_0/", "/", 1): np.stack(
            [apart[name.replace("_0/", f"_{block}/", 1)] for block in range(3)]
        )
        for name in apart
        if "encoderblock_0/" in name
    }
    np.savez("in.npz", **under(prefix, stacked))
    assert_same(read("in.npz", target="big-vision"), apart)
    assert "give a --target" in refusal("in.npz", "out/", pipeline="1,2")


def test_old_torchvision_names():
    new = read(timm_vit(), target="torchvision")
    old = {
        name.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): new[name]
        for name in new
    }
    assert_same(read(old, target="torchvision"), new)


@pytest.mark.parametrize(("target", "prefix"), [("mmseg", "backbone."), ("mmpretrain", "")])
def test_the_prefix_setting(target, prefix):
    written = read(timm_vit(), target=target, set={"prefix": prefix})
    assert f"{prefix}layers.1.ln2.bias" in written
    assert_same(read(written, target="mmseg"), read(timm_vit(), target="mmseg"))


def test_a_stranger_gets_the_closest_dialect_and_what_did_not_fit():
    weights = {name.replace("blocks", "stages"): value for name, value in timm_vit().items()}
    message = refusal(save(without(weights, "norm.", "cls")), target="hf")
    assert all(
        words in message for words in ["timm dialect", "'stages.", "'blocks.{i}.", "--rename"]
    )
    assert "mmseg" in refusal(save(filled({"layers.0.attn.attn.inproj": (2,)})), target="hf")


def test_a_language_model_without_its_head_is_told_what_it_is():
    weights = within("language_model.model.", llava())
    assert "--rename '*=model.*'" in refusal(save(weights), target="hf")
    assert_same(
        within("model.", read(weights, target="hf", rename="*=model.*", accept="missing-head")),
        weights,
    )


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        (timm_vit(), {"source_dialect": "timm"}, "Add a --target"),
        (timm_vit(), {"target": "tim"}, "Did you mean timm"),
        (timm_vit(), {"target": "llava-original"}, "The choices are"),
        (timm_vit(), {"target": "hf", "source_dialect": "mmsge"}, "Did you mean mmseg"),
        (timm_vit(), {"target": "hf", "source_dialect": "jax"}, "fit no model"),
        (timm_vit(), {"target": "jax", "heads": "text=3"}, "has these: decoder"),
        (timm_vit(), {"target": "jax", "heads": "many"}, "whole number"),
        (timm_vit(), {"target": "jax", "set": "batch=1"}, "has no settings"),
        (timm_vit(), {"target": "mmseg", "set": "prefix=(a|b)"}, "takes letters"),
        (without(timm_vit(), "head.bias"), {"target": "hf"}, "lacks 'head.bias'"),
        (clip(), {"target": "torchvision"}, "no place for 'visual.ln_pre."),
        (llava(), {"target": "timm"}, "add --part vision"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(weights, options, cause):
    assert cause in refusal(save(weights), **options)

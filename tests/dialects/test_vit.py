import numpy as np
import pytest

import streamvit
from tests.support import expected
from tests.support.checkpoints import assert_same, jax_vit, read, refusal, save, without
from tests.support.frameworks import load_in_torch


@pytest.mark.parametrize("depth", [1, 12, 32])
def test_jax_to_mmseg_at_any_depth(depth):
    np.savez("ViT-L_16-i21k.npz", **jax_vit(depth))
    report = streamvit.convert("ViT-L_16-i21k.npz", "out.pth", target="mmseg")
    assert_same(load_in_torch("out.pth"), expected.mmseg_vit(jax_vit(depth)))
    assert set(report.dropped) == {
        "head/bias",
        "head/kernel",
        "pre_logits/bias",
        "pre_logits/kernel",
    }
    notes = " ".join(report.notes)
    for setting in ["patch_bias=True", "final_norm=True", f"num_layers={depth},", "num_heads=3"]:
        assert setting in notes
    assert "approximate='tanh'" in notes
    assert "pre_norm" not in notes


def test_current_flax_numbering_is_read_and_the_released_one_written():
    renumbered = {
        name.replace("Attention_1", "Attention_0")
        .replace("Norm_2", "Norm_1")
        .replace("Block_3", "Block_0"): value
        for name, value in jax_vit().items()
    }
    assert_same(read(save(renumbered), target="jax"), jax_vit())


def test_mmseg_to_jax_needs_the_heads():
    source = save({name: value.copy() for name, value in expected.mmseg_vit(jax_vit()).items()})
    assert "--heads" in refusal(source, target="jax")
    assert "5 heads" in refusal(source, target="jax", heads=5)
    assert_same(read(source, target="jax", heads=3), without(jax_vit(), "head/", "pre_logits"))


def test_heads_that_contradict_the_shapes():
    assert "but 4 according to --heads" in refusal(save(jax_vit()), target="mmseg", heads=4)


def test_what_a_target_needs_or_cannot_hold():
    weights = {name: value.copy() for name, value in expected.mmseg_vit(jax_vit()).items()}
    source = save(without(weights, "projection.bias"))
    assert "jax needs 'embedding/bias'" in refusal(source, target="jax", heads=3)
    source = save(weights | dict.fromkeys(["ln_pre.weight", "ln_pre.bias"], weights["ln1.bias"]))
    assert "no place for 'ln_pre." in refusal(source, target="jax", heads=3, unmapped="drop")

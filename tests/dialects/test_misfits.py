"""Tensors that no rule knows or that are missing, and models that a dialect cannot hold."""

import numpy as np
import pytest

import streamvit
from tests.support.bad_files import only_text
from tests.support.checkpoints import (
    assert_same,
    clip,
    filled,
    jax_vit,
    llava,
    read,
    refusal,
    save,
    timm_vit,
    without,
)
from tests.support.doubts import accepting
from tests.support.formats import ONE_OF_EACH, saved
from tests.support.transformers import (
    LLAMA_3_ROPE,
    folder_of,
    language_config,
    new_language_model,
    new_llava,
)

pytestmark = pytest.mark.slow

ONES = np.ones(8, np.float32)
TOWER = "vision_tower.vision_model."


@pytest.mark.parametrize("saver", ONE_OF_EACH)
def test_a_tensor_that_no_rule_knows(saver):
    stray = {"language_model.model.layers.0.self_attn.q_proj.wieght": ONES}
    source = saved(saver, llava() | stray)
    message = refusal(source, target="hf")
    assert "wieght" in message
    assert "layers.{i}.self_attn.q_proj.weight" in message
    assert "--unmapped" in message

    kept = streamvit.convert(source, "kept.npz", target="hf", unmapped="keep")
    assert_same(dict(np.load("kept.npz")), llava() | stray)
    dropped = streamvit.convert(source, "dropped.npz", target="hf", unmapped="drop")
    assert_same(dict(np.load("dropped.npz")), llava())
    assert list(kept.kept_unmapped) == list(dropped.dropped) == list(stray)


@pytest.mark.parametrize(
    ("weights", "absent", "target"),
    [
        (llava(), f"{TOWER}encoder.layers.1.self_attn.k_proj.weight", "mindspore"),
        (llava(), "language_model.model.layers.0.self_attn.k_proj.weight", "hf"),
        (jax_vit(), "Transformer/encoderblock_1/MultiHeadDotProductAttention_1/key/", "mmseg"),
        (llava(), f"{TOWER}encoder.layers.1.", "mindspore"),
        (timm_vit(3), "blocks.0.", "hf"),
        (jax_vit(3), "Transformer/encoderblock_1/", "timm"),
        (clip(3), "visual.transformer.resblocks.1.", "hf"),
    ],
    ids=only_text,
)
def test_q_and_v_without_k_or_a_missing_block(weights, absent, target):
    for unmapped in ("error", "keep", "drop"):
        message = refusal(save(without(weights, absent)), target=target, unmapped=unmapped)
        assert f"lacks '{absent}" in message
        assert "--unmapped" not in message


SIGLIP = without(llava(), "class_embedding", "pre_layrnorm") | filled(
    {f"{TOWER}embeddings.patch_embedding.bias": (8,)}
)
HYBRID = jax_vit() | filled({"conv_root/kernel": (7, 7, 3, 4), "block1/unit1/conv1/kernel": (3,)})


@pytest.mark.parametrize(
    ("weights", "target", "cause"),
    [
        (SIGLIP, "mindspore", "no place for 'vision_tower.vision_model.embeddings.patch_emb"),
        (HYBRID, "mmseg", "ResNet stem"),
        (timm_vit(patch_embed__backbone__stem__conv__weight=(4, 3, 7, 7)), "mmseg", "ResNet stem"),
        (clip() | filled({"visual.layer1.0.conv1.weight": (4,)}), "hf", "a ResNet tower"),
        (timm_vit(reg_token=(1, 2, 12)), "mmseg", "no place for 'reg_token'"),
    ],
    ids=only_text,
)
def test_what_a_target_cannot_hold(weights, target, cause):
    source = save(weights)
    assert cause in refusal(source, target=target)
    assert cause in refusal(source, target=target, unmapped="drop")
    assert_same(read(source), weights)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("gemma", {"head_dim": 8}, "architecture gemma (its norms add 1"),
        ("granite", {}, "know how to write the architecture granite"),
        ("mistral", {"sliding_window": 4}, "window of 4"),
        ("llama", {"hidden_act": "relu"}, "activation of 'relu'"),
    ],
)
@pytest.mark.parametrize("in_a_llava", [False, True])
def test_what_mindformers_cannot_compute_is_refused(kind, settings, cause, in_a_llava):
    config = language_config(kind, **settings)
    model = new_llava(config) if in_a_llava else new_language_model(kind, **settings)
    assert cause in refusal(folder_of(model), "out.ckpt", target="mindspore")


def test_mindformers_is_told_the_settings_that_it_needs():
    model = new_language_model(rope_parameters=LLAMA_3_ROPE, head_dim=6)
    _, report = accepting("lost-settings", folder_of(model), "out.ckpt", target="mindspore")
    assert "num_heads=4, n_kv_heads=2, theta=50.0 and rms_norm_eps=1e-06" in " ".join(report.notes)
    scaling, head = report.warnings
    assert ("'factor': 8.0" in scaling, "extend_method=LLAMA3" in scaling) == (True, True)
    assert "head_dim" in head
    plain = folder_of(new_language_model("qwen2"), "plain")
    assert streamvit.convert(plain, "plain.ckpt", target="mindspore", strict=True).notes

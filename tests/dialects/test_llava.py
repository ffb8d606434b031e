import numpy as np
import pytest

import streamvit
from tests.support import expected
from tests.support.checkpoints import (
    LAYOUTS,
    assert_same,
    filled,
    in_layout,
    llava,
    read,
    refusal,
    save,
    save_shards,
    without,
)
from tests.support.doubts import accepting

TOWER = "vision_tower.vision_model."
PROJECTOR = "multi_modal_projector.linear_2"
ONES = np.ones(8, np.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_hf_writes_layout_a(layout):
    assert_same(read(save(in_layout(llava(), layout)), target="hf"), llava())


def test_mindformers_names_are_read_too():
    report = streamvit.convert(save(expected.mindformers_llava(llava())), "out.npz", target="hf")
    assert_same(dict(np.load("out.npz")), llava())
    assert (report.source_dialect, report.split, report.fused) == ("mindspore", 18, 0)


def test_an_untied_head_is_not_invented():
    source = save_shards(without(llava(), "lm_head"), config={"tie_word_embeddings": False})
    assert "lacks 'language_model.lm_head.weight'" in refusal(source, target="mindspore")


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (llava() | {f"{TOWER}encoder.layers.999999.mlp.fc2.bias": ONES}, "layers.3."),
        (in_layout(without(llava(), TOWER), "original"), "OUTPUT --add CLIP --target mindspore"),
        (without(llava(), "embed_tokens"), "lacks 'language_model.model.embed_tokens"),
        (
            llava() | filled({f"{PROJECTOR}.weight": (7, 16), f"{PROJECTOR}.bias": (7,)}),
            "language.width is 16",
        ),
        (llava() | filled({"image_newline": (16,)}), "llava_next"),
        (llava() | {f"{TOWER}post_layernorm.bias": ONES[:7]}, "post_layernorm.bias"),
        (llava() | {f"{TOWER}post_layernorm.bias": ONES[None]}, "[1, 8], where [vision.width]"),
        (llava() | {"vision_tower.post_layernorm.bias": ONES}, "would both become"),
        (
            llava() | {"language_model.model.layers.0.self_attn.q_proj.bias": np.ones(16)},
            "layers.1.self_attn.q_proj.bias",
        ),
        ({"lm_head.weight": ONES, "other": ONES, "another": ONES}, "fit no model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(weights, cause):
    assert cause in refusal(save(weights), target="mindspore")


def test_mindformers_takes_biases_for_q_k_and_v_alone():
    def biases(letters):
        name = "language_model.model.layers.{}.self_attn.{}_proj.bias"
        return {name.format(index, letter): np.ones(16) for index in (0, 1) for letter in letters}

    report = streamvit.convert(save(llava() | biases("qkv")), "out.npz", target="mindspore")
    assert "language_model.model.layers.1.attention.wk.bias" in np.load("out.npz")
    assert "qkv_has_bias=True" in report.notes[-1]
    message = refusal(save(llava() | biases("qkvo")), target="mindspore")
    assert "no place for 'language_model.model.layers.0.self_attn.o_proj.bias'" in message


def test_another_architecture_under_llamas_names_is_a_doubt():
    source = save_shards(llava(), config={"text_config": {"model_type": "yi"}})
    message, _ = accepting("lost-settings", source, "out.ckpt", target="mindspore")
    assert "the model_type 'yi'" in message


def test_the_config_reveals_a_missing_last_block():
    source = save_shards(llava(), config={"text_config": {"num_hidden_layers": 3}})
    assert "2 according to its tensors, but 3" in refusal(source, target="mindspore")


def test_a_group_of_mixed_dtypes_needs_a_cast():
    source = save(llava() | {f"{TOWER}encoder.layers.0.self_attn.k_proj.bias": np.ones(8, "f2")})
    assert "--dtype" in refusal(source, target="mindspore")
    fused = read(source, target="mindspore", dtype="fp32")
    assert (fused["vision_encoder.transformer.resblocks.0.attn.in_proj.bias"][8:16] == 1).all()


def test_a_kept_tensor_cannot_take_a_written_name():
    source = save(llava() | {"adapter.adapter.bias": ONES})
    assert "would both become" in refusal(source, target="mindspore", unmapped="keep")


def test_a_target_without_this_model():
    assert "hf, mindspore" in refusal(save(llava()), target="mmseg")

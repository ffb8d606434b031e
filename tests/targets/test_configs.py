"""A config that is written is true of the weights beside it.

Those whose consumer is timm or open_clip are in tests/vision/test_folders.py.
"""

import json
from pathlib import Path

import pytest
import transformers

import streamvit
from tests.support.checkpoints import in_layout, read, refusal, save
from tests.support.doubts import accepting
from tests.support.frameworks import from_torch
from tests.support.models import assert_close, images, pretrained, saved
from tests.support.transformers import (
    IMAGE_TOKEN,
    LLAMA_3_ROPE,
    config_in,
    edit_config,
    folder_of,
    language_config,
    loaded_as_it_says,
    new_clip,
    new_language_model,
    new_llava,
    new_vit,
    result_of,
)

pytestmark = pytest.mark.slow


def as_its_authors_save_it(model, kind):
    state = {name: from_torch(each) for name, each in model.state_dict().items()}
    save(in_layout(state, "original", given_in="C"), "in/model.safetensors")
    flat = model.config.text_config.to_diff_dict() | {
        "model_type": kind,
        "architectures": ["LlavaLlamaForCausalLM"],
        "mm_vision_tower": "openai/clip-vit-large-patch14-336",
        "mm_hidden_size": 24,
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": model.config.vision_feature_layer,
        "mm_vision_select_feature": "patch",
    }
    flat["rope_theta"] = flat.pop("rope_parameters")["rope_theta"]
    Path("in/config.json").write_text(json.dumps(flat))
    return "in"


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("llava", {"kind": "llama", "rms_norm_eps": 0.1}),
        ("llava_mistral", {"kind": "mistral", "sliding_window": 8, "rope_theta": 30.0}),
        ("llava_qwen", {"kind": "qwen2", "hidden_act": "gelu"}),
    ],
)
def test_the_flat_config_of_llavas_authors(kind, text):
    model = new_llava(language_config(**text), vision_feature_layer=-1)
    source = as_its_authors_save_it(model, kind)
    assert "--heads" in refusal(source, "out/", target="hf")
    [warning] = accepting("image-token", source, target="hf", heads=3)[1].warnings
    assert "image_token_index is 32000, in a vocabulary of 40" in warning
    again = pretrained(type(model), "out", image_token_index=IMAGE_TOKEN)
    assert_close(result_of(again), result_of(model))
    assert again.config.image_seq_length == 4


@pytest.mark.parametrize("target", ["hf", None])
def test_clips_legacy_block_is_read_as_transformers_reads_it(target):
    def with_legacy_block(config):
        config["vision_config_dict"] = config["vision_config"]
        config["vision_config"] = {"hidden_act": "relu", "num_attention_heads": 2}
        del config["vision_config_dict"]["hidden_act"]

    edit_config(folder_of(new_clip()), with_legacy_block)
    model = loaded_as_it_says("in")
    streamvit.convert("in", "out/", target=target, image_size=16, strict=True)
    expected = model.vision_model(images(16), interpolate_pos_encoding=True).pooler_output
    assert_close(loaded_as_it_says().vision_model(images(16)).pooler_output, expected)


@pytest.mark.parametrize("options", [{"target": "hf"}, {"dtype": "fp32"}])
@pytest.mark.parametrize("rope", [LLAMA_3_ROPE, {"rope_type": "default", "rope_theta": 50.0}])
@pytest.mark.parametrize("taken", [["rope_parameters"], ["rope_theta", "rope_scaling"], []])
def test_either_spelling_of_the_rotary_settings_is_enough(options, rope, taken):
    model = new_llava(language_config(rope_parameters=dict(rope)))
    streamvit.convert(folder_of(model), "out/", **options)
    edit_config(
        "out", lambda config: [config["text_config"].pop(each, 0) for each in taken] and None
    )
    assert_close(result_of(loaded_as_it_says()), result_of(model))


@pytest.mark.parametrize("config", ["base", "base/config.json"])
@pytest.mark.parametrize("through", [None, "mindspore"])
def test_config_supplies_what_a_training_file_lacks(config, through):
    model = new_llava(language_config("mistral", rope_theta=30.0), vision_feature_layer=-1)
    Path(folder_of(model, "base"), "tokenizer.json").write_text("{}")
    streamvit.convert(saved(model), "bare.npz", target=through)
    streamvit.convert("bare.npz", "out/", target="hf", config=config, strict=True)
    assert_close(result_of(loaded_as_it_says()), result_of(model))
    assert Path("out/tokenizer.json").exists()


@pytest.mark.parametrize("target", ["hf", None])
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 16}, "width is 32"),
        ({"num_key_value_heads": 4}, "key_heads is 4"),
        ({"num_hidden_layers": 3}, "depth is 2"),
        ({"attention_bias": True}, "block.0.q.bias"),
    ],
)
def test_a_config_of_another_model_is_refused(other, cause, target):
    folder_of(new_language_model(**other), "other")
    assert cause in refusal(saved(new_language_model()), "out/", target=target, config="other")


@pytest.mark.parametrize("target", ["hf", None])
def test_a_config_of_another_kind_of_model_is_refused(target):
    source = saved(new_language_model("qwen2"))
    assert "not of a llama" in refusal(source, "out/", target=target, config=folder_of(new_vit()))
    mistral = folder_of(new_language_model("mistral"), "mistral")
    assert "block.0.q.bias" in refusal(source, "out/", target=target, config=mistral)


def test_a_wrong_config_of_the_source_is_carried_only_with_a_warning():
    edit_config(folder_of(new_vit()), lambda config: config | {"patch_size": 2})
    assert "patch_size is 2" in streamvit.convert("in", "out/").warnings[0]


def test_fields_that_a_config_leaves_to_their_defaults():
    model = new_vit(num_attention_heads=12, layer_norm_eps=1e-12)
    omitted = ("num_attention_heads", "hidden_act", "layer_norm_eps", "num_channels", "qkv_bias")
    edit_config(folder_of(model), lambda old: {k: old[k] for k in old if k not in omitted})
    streamvit.convert("in", "out/", target="hf", strict=True)
    assert config_in() == config_in("in")
    kernel = read("in", target="jax")
    assert kernel["Transformer/encoderblock_0/MultiHeadDotProductAttention_1/key/bias"].shape == (
        12,
        2,
    )


@pytest.mark.parametrize("target", ["hf", None])
def test_dropped_blocks_and_heads_leave_a_true_config(target):
    model = new_language_model("qwen2", num_hidden_layers=3)
    report = streamvit.convert(folder_of(model), "out/", target=target, drop="model.layers.2.*")
    assert report.warnings == ["The model is left with 2 of its 3 blocks."]
    del model.model.layers[2]
    assert_close(result_of(loaded_as_it_says()), result_of(model))

    vit = new_vit(id2label=dict(enumerate("abcde")))
    streamvit.convert(folder_of(vit, "vit"), "bare/", target=target, drop="classifier.*")
    assert (config_in("bare")["architectures"], "id2label" in config_in("bare")) == (
        ["ViTModel"],
        False,
    )
    bare = pretrained(transformers.AutoModel, "bare", add_pooling_layer=False)
    assert_close(result_of(bare), result_of(vit.vit))


def test_edited_names_that_no_class_has_get_no_config():
    report = streamvit.convert(folder_of(new_llava()), "out/", only="language_model.*")
    assert ("--target" in report.warnings[0], Path("out/config.json").exists()) == (True, False)


@pytest.mark.parametrize("target", ["hf", None])
def test_labels_of_another_head_are_left_out(target):
    folder_of(new_vit(id2label=dict(enumerate("abcde"))), "base")
    tuned = new_vit(num_labels=3)
    report = streamvit.convert(folder_of(tuned), "out/", target=target, config="base/config.json")
    assert "labels for another number of classes" in report.warnings[0]
    assert_close(result_of(loaded_as_it_says()), result_of(tuned))

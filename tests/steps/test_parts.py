"""A part of a composed model computes alone what it did in the whole."""

import pytest
import torch
import transformers

import streamvit
from tests.support.checkpoints import refusal
from tests.support.families import build
from tests.support.models import assert_close, images, saved
from tests.support.transformers import (
    LANGUAGE,
    WORDS,
    config_in,
    edit_config,
    folder_of,
    language_config,
    loaded_as_it_says,
    new_clip,
    new_llava,
    new_qwen_vl,
    result_of,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", ["hf", None])
@pytest.mark.parametrize("options", [{"only": "vision_model.*"}, {"part": "vision"}])
def test_a_tower_keeps_its_own_config(options, target):
    model = new_clip(vision={"hidden_act": "gelu", "layer_norm_eps": 0.1})
    report = streamvit.convert(folder_of(model), "out/", target=target, strict=True, **options)
    assert_close(
        loaded_as_it_says()(images(8)).last_hidden_state,
        model.vision_model(images(8)).last_hidden_state,
    )
    assert ("visual_projection.weight" in report.dropped) == ("only" in options)


def test_a_text_tower():
    model = new_clip(text={"hidden_act": "gelu", "eos_token_id": 7})
    streamvit.convert(folder_of(model), "out/", part="text", strict=True)
    ids = torch.tensor([[1, 29, 7, 0]])
    assert_close(loaded_as_it_says()(ids).text_embeds, model.get_text_features(ids).pooler_output)


@pytest.mark.parametrize("options", [{"only": "language_model.*"}, {"part": "language"}])
@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 2.0}, "GraniteForCausalLM"),
        ("mistral", {"sliding_window": 4, "eos_token_id": 7}, "MistralForCausalLM"),
        ("seed_oss", {"head_dim": 6, "attention_out_bias": False}, "SeedOssForCausalLM"),
    ],
)
def test_a_language_model_keeps_its_own_config(kind, settings, name, options):
    model = new_llava(language_config(kind, **settings))
    streamvit.convert(folder_of(model), "out/", target="hf", strict=True, **options)
    alone = loaded_as_it_says()
    assert (type(alone).__name__, alone.config.eos_token_id) == (
        name,
        settings.get("eos_token_id", 2),
    )
    # LLaVA's own head leaves Granite's scaling out.
    assert_close(alone(WORDS).logits * settings.get("logits_scaling", 1), model(WORDS).logits)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("options", [{"drop": "visual.*", "target": "hf"}, {"part": "language"}])
def test_a_qwen_without_its_tower(options, is_flat):
    def flattened(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}

    model = new_qwen_vl()
    edit_config(folder_of(model), flattened if is_flat else dict)
    streamvit.convert("in", "out/", strict=True, **options)
    assert (config_in()["model_type"], "vision_config" in config_in()) == ("qwen2", False)
    assert_close(result_of(loaded_as_it_says()), model(WORDS).logits)


def test_the_language_model_of_a_qwens_training_file():
    model = new_qwen_vl()
    streamvit.convert(saved(model), "out/", part="language", config=folder_of(model), strict=True)
    assert "mrope" not in str(config_in())
    assert_close(result_of(loaded_as_it_says()), model(WORDS).logits)


def test_a_model_whose_tower_is_kept_without_rules_keeps_its_whole_config():
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": LANGUAGE["hidden_size"], "num_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2]}
    text = LANGUAGE | {"rope_parameters": rope}
    model = build("Qwen2VLForConditionalGeneration", text_config=text, vision_config=vision)
    streamvit.convert(folder_of(model), "out/", target="hf", unmapped="keep", strict=True)
    assert_close(loaded_as_it_says()(WORDS).logits, model(WORDS).logits)


def test_either_tower_of_a_new_clip_loads_alone():
    model = new_clip()
    streamvit.convert(folder_of(model), "open.pt", target="open-clip")
    streamvit.convert("open.pt", "out/", target="hf", heads="3,text=3", set="activation=quick_gelu")
    tower = transformers.CLIPVisionModelWithProjection.from_pretrained("out")
    assert_close(tower(images(8)).image_embeds, model.get_image_features(images(8)).pooler_output)
    assert (
        transformers.CLIPTextModelWithProjection.from_pretrained("out").config.projection_dim == 7
    )


def test_a_tower_without_rules_is_on_the_first_stage():
    streamvit.convert(folder_of(new_qwen_vl()), "out/", pipeline="auto:2", strict=True)
    stages = config_in("out", "device_map.json")
    assert (stages["visual"], stages["model.layers.1"], stages["lm_head"]) == (0, 1, 1)


def test_a_part_with_tensors_that_have_no_rule_is_refused_or_warned_of():
    source = folder_of(new_llava(language_config("bitnet")))
    message = refusal(source, "out/", part="language")
    assert ("'bitnet'" in message, "--unmapped" in message) == (True, False)
    report = streamvit.convert(source, "out/", part="language", unmapped="keep")
    assert ("may pass over" in report.warnings[0], config_in()["model_type"]) == (True, "bitnet")


@pytest.mark.parametrize("options", [{"only": "vision_tower.*"}, {"part": "vision"}])
def test_the_tower_of_a_llava_with_a_head_width_of_its_own(options):
    model = new_llava(language_config(head_dim=6))
    streamvit.convert(folder_of(model), "out/", target="hf", strict=True, **options)
    assert_close(result_of(loaded_as_it_says()), model.model.vision_tower(images(8))[0])

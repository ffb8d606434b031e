"""Ordinary inputs that could pass, with exit status 0, as a model that computes something else.

Those whose consumer is timm or open_clip are in tests/vision/test_folders.py.
"""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file

import streamvit
from tests.support import processes
from tests.support.checkpoints import in_layout, read, refusal, save, timm_vit
from tests.support.doubts import accepting
from tests.support.families import build
from tests.support.frameworks import from_torch
from tests.support.models import assert_close, images, pretrained, saved
from tests.support.transformers import (
    IMAGE_TOKEN,
    LANGUAGE,
    WORDS,
    config_in,
    edit_config,
    folder_of,
    language_config,
    loaded_as_it_says,
    new_clip,
    new_language_model,
    new_llava,
    new_qwen_vl,
    new_vit,
    result_of,
)

pytestmark = pytest.mark.slow

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "rope_theta": 50.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}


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


def test_either_tower_of_a_new_clip_loads_alone():
    model = new_clip()
    streamvit.convert(folder_of(model), "open.pt", target="open-clip")
    streamvit.convert("open.pt", "out/", target="hf", heads="3,text=3", set="activation=quick_gelu")
    tower = transformers.CLIPVisionModelWithProjection.from_pretrained("out")
    assert_close(tower(images(8)).image_embeds, model.get_image_features(images(8)).pooler_output)
    assert (
        transformers.CLIPTextModelWithProjection.from_pretrained("out").config.projection_dim == 7
    )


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
    model = new_language_model(rope_parameters=LLAMA_3, head_dim=6)
    _, report = accepting("lost-settings", folder_of(model), "out.ckpt", target="mindspore")
    assert "num_heads=4, n_kv_heads=2, theta=50.0 and rms_norm_eps=1e-06" in " ".join(report.notes)
    scaling, head = report.warnings
    assert ("'factor': 8.0" in scaling, "extend_method=LLAMA3" in scaling) == (True, True)
    assert "head_dim" in head
    plain = folder_of(new_language_model("qwen2"), "plain")
    assert streamvit.convert(plain, "plain.ckpt", target="mindspore", strict=True).notes


@pytest.mark.parametrize("options", [{"target": "hf"}, {"dtype": "fp32"}])
@pytest.mark.parametrize("rope", [LLAMA_3, {"rope_type": "default", "rope_theta": 50.0}])
@pytest.mark.parametrize("taken", [["rope_parameters"], ["rope_theta", "rope_scaling"], []])
def test_either_spelling_of_the_rotary_settings_is_enough(options, rope, taken):
    model = new_llava(language_config(rope_parameters=dict(rope)))
    streamvit.convert(folder_of(model), "out/", **options)
    edit_config(
        "out", lambda config: [config["text_config"].pop(each, 0) for each in taken] and None
    )
    assert_close(result_of(loaded_as_it_says()), result_of(model))


@pytest.mark.parametrize("target", ["hf", None])
@pytest.mark.parametrize("is_nested", [False, True])
def test_all_that_depends_on_the_image_size_follows(target, is_nested):
    folder_of(new_llava())
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    pictures.save_pretrained("in")
    if is_nested:
        nested = {"image_processor": config_in("in", "preprocessor_config.json"), "patch_size": 4}
        Path("in/processor_config.json").write_text(json.dumps(nested))
        os.remove("in/preprocessor_config.json")
    streamvit.convert("in", "out/", target=target, image_size=24, strict=True)
    pixels = transformers.CLIPImageProcessorPil.from_pretrained("out")(Image.new("RGB", (50, 70)))
    assert (pixels.pixel_values[0].shape, config_in()["image_seq_length"]) == ((3, 24, 24), 36)
    assert result_of(loaded_as_it_says(), 24).isfinite().all()


SIDE_FILES = ["tekken.json", "LICENSE", "1_Pooling/config.json", "modules.json", "modeling_x.py"]


@pytest.mark.parametrize("has_own_code", [False, True])
def test_each_side_file_is_copied_or_named(has_own_code):
    folder_of(new_language_model())
    edit_config(
        "in", lambda config: config | {"auto_map": {"A": "modeling_x.X"} if has_own_code else {}}
    )
    others = ["README.md", "optimizer.pt", "adapter_config.json", "runs/log"]
    for name in SIDE_FILES + others:
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text(name)
    Path("in/modules.json").write_text('[{"path": "1_Pooling"}]')
    fates = streamvit.convert("in", "out/", dtype="bf16").side_files
    assert fates.keys() == set(os.listdir("in")) - {"model.safetensors"}
    for name in SIDE_FILES + others:
        is_copied = name in SIDE_FILES and (has_own_code or not name.endswith(".py"))
        assert (fates[name.partition("/")[0]] == "copied") == is_copied
        assert Path("out", name).exists() == is_copied
        assert not is_copied or Path("out", name).read_text() == Path("in", name).read_text()
    assert set(streamvit.convert("in", "out.pth").side_files) == set(fates)
    Path("out/1_Pooling/config.json").write_text("other")
    result = processes.streamvit("verify", "in", "out/", "--dtype", "bf16")
    assert (result.returncode, "1_Pooling/config.json is not as" in result.stdout) == (1, True)


def test_an_adapter_stays_an_adapter():
    weights = {
        f"base_model.model.q_proj.lora_{each}.weight": np.ones((2, 2), "f4") for each in "AB"
    }
    save(weights, "in/adapter_model.safetensors")
    Path("in/adapter_config.json").write_text('{"r": 2, "peft_type": "LORA"}')
    streamvit.convert("in", "out/", dtype="fp16", strict=True)
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    assert config_in("out", "adapter_config.json") == config_in("in", "adapter_config.json")
    assert load_file("out/adapter_model.safetensors").keys() == weights.keys()


def test_nothing_stale_stays_and_verify_would_see_it():
    folder_of(new_language_model())
    Path("in/tokenizer.json").write_text("{}")
    streamvit.convert("in", "out/")
    mine = {"notes.txt", "LICENSE", "params.json", "processing_x.py", "adapter_model.safetensors"}
    for name in mine:
        Path("out", name).write_text("mine")
    Path("out/01_Data").mkdir()
    report = streamvit.convert(save(timm_vit()), "out/", overwrite=True)
    assert set(os.listdir("out")) == {*mine, "01_Data", *(Path(each).name for each in report.files)}
    assert "'config.json', 'generation_config.json', 'tokenizer.json'" in report.warnings[0]
    assert processes.streamvit("verify", "in.safetensors", "out/").returncode == 0
    Path("out/tokenizer.json").write_text("{}")
    result = processes.streamvit("verify", "in.safetensors", "out/")
    assert (result.returncode, "tokenizer.json is left from" in result.stdout) == (1, True)


def test_the_code_and_the_modules_of_an_older_checkpoint_go_with_it():
    edit_config(folder_of(new_vit()), lambda old: old | {"auto_map": {"A": "modeling_x.X"}})
    Path("in/1_Pooling").mkdir()
    for name in ("modeling_x.py", "1_Pooling/config.json", "modules.json"):
        Path("in", name).write_text('[{"path": "1_Pooling"}]')
    for source in ("in", "in", folder_of(new_vit(), "plain")):
        report = streamvit.convert(source, "out/", overwrite=True, strict=True)
    assert set(os.listdir("out")) == {Path(each).name for each in report.files}


def test_one_rank_is_never_taken_for_the_whole():
    Path("step").mkdir()
    module = {"weight": torch.empty(0), "buffer": torch.ones(2)}
    state = {"module": module, "param_shapes": [{"weight": torch.Size([4, 4])}]}
    torch.save(state, "step/zero_pp_rank_0_mp_rank_00_model_states.pt")
    torch.save(state, "renamed.pt")
    for source in ("step", "step/zero_pp_rank_0_mp_rank_00_model_states.pt", "renamed.pt"):
        assert "DeepSpeed's ZeRO" in refusal(source)

    for pattern in ("consolidated.{:02}.pth", "mp_rank_{:02}_model_states.pt"):
        Path(pattern[0]).mkdir()
        for rank in (0, 1):
            torch.save({"weight": torch.ones(2)}, Path(pattern[0], pattern.format(rank)))
        for source in (pattern[0], Path(pattern[0], pattern.format(0))):
            assert "divided among several ranks" in refusal(source)


def test_a_tower_without_rules_is_on_the_first_stage():
    streamvit.convert(folder_of(new_qwen_vl()), "out/", pipeline="auto:2", strict=True)
    stages = config_in("out", "device_map.json")
    assert (stages["visual"], stages["model.layers.1"], stages["lm_head"]) == (0, 1, 1)


@pytest.mark.parametrize("target", [None, "timm", "big-vision"])
def test_resized_positions_are_rounded_once(target):
    narrow = {name: each.astype(ml_dtypes.bfloat16) for name, each in timm_vit().items()}
    options = {"image_size": 28, "target": target, "heads": 3}
    exact, found = (read(narrow, dtype=each, **options) for each in ("fp32", "fp16"))
    for name, values in exact.items():
        np.testing.assert_array_equal(found[name], values.astype("float16"), name)


def test_a_channel_of_zeros_may_be_padding_or_not():
    weights = timm_vit(patch_embed__proj__weight=(12, 4, 4, 4))
    weights["patch_embed.proj.weight"][:, 3] = 0
    streamvit.convert(save(weights), "in.pkl", target="aitemplate")
    report = streamvit.convert("in.pkl", "out.npz", target="timm")
    assert any("taken for padding" in each for each in report.warnings)
    Path("channels.json").write_text('{"num_channels": 4}')
    kernel = read("in.pkl", target="timm", config="channels.json")["patch_embed.proj.weight"]
    assert kernel.shape == (12, 4, 4, 4)


# --config, and edits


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


def test_a_part_with_tensors_that_have_no_rule_is_refused_or_warned_of():
    source = folder_of(new_llava(language_config("bitnet")))
    message = refusal(source, "out/", part="language")
    assert ("'bitnet'" in message, "--unmapped" in message) == (True, False)
    report = streamvit.convert(source, "out/", part="language", unmapped="keep")
    assert ("may pass over" in report.warnings[0], config_in()["model_type"]) == (True, "bitnet")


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

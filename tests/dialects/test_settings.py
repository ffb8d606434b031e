"""Random settings of transformers' own config classes never make a silent difference.

tests/vision/test_folders.py does the same for timm's and open_clip's.
"""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

import streamvit
from tests.support.checkpoints import refusal, save, timm_vit
from tests.support.doubts import accepting
from tests.support.models import assert_close, saved
from tests.support.transformers import (
    WORDS,
    config_in,
    folder_of,
    language_config,
    loaded_as_it_says,
    new_clip,
    new_language_model,
    new_llava,
    new_vit,
    result_of,
)

ROTARY = [
    {"rope_type": "default", "rope_theta": 20.0},
    {"rope_type": "linear", "factor": 3.0, "rope_theta": 90.0},
    {"rope_type": "yarn", "factor": 4.0, "rope_theta": 90.0, "original_max_position_embeddings": 4},
]
LANGUAGE = {
    "hidden_act": ["gelu", "relu", "swish"],
    "rms_norm_eps": [1e-5, 0.1],
    "rope_parameters": ROTARY,
    "tie_word_embeddings": [True],
    "head_dim": [6],
}
OF_KIND = {
    "llama": {"attention_bias": [True], "mlp_bias": [True]},
    "mistral": {"sliding_window": [3, None]},
    "qwen2": {"use_sliding_window": [True], "sliding_window": [3], "max_window_layers": [1]},
    "gemma": {},
}
LLAVA = {
    "projector_hidden_act": ["relu", "gelu_new"],
    "vision_feature_layer": [-1],
    "vision_feature_select_strategy": ["full"],
    "multimodal_projector_bias": [False],
}
TOWER = {"hidden_act": ["gelu", "relu"], "layer_norm_eps": [0.1]}


def draw(generator, choices, odds):
    chosen = {
        key: generator.choice(each) for key, each in choices.items() if generator.random() < odds
    }
    return json.loads(json.dumps(chosen))  # transformers edits what it is given.


@pytest.mark.slow
def test_a_llava_and_its_language_model(monkeypatch, tmp_path_factory):
    generator, outcomes = random.Random(0), Counter()
    for _ in range(40):
        monkeypatch.chdir(tmp_path_factory.mktemp("draw"))
        kind = generator.choice(["llama", *OF_KIND])
        odds = generator.choice([0.08, 0.3])
        text = draw(generator, LANGUAGE | OF_KIND[kind], odds)
        tower, whole = draw(generator, TOWER, odds), draw(generator, LLAVA, odds)
        model = new_llava(language_config(kind, **text), tower, **whole)
        expected = result_of(model)

        # Whatever transformers can say, a folder for it keeps.
        streamvit.convert(folder_of(model), "part/", part="language", strict=True)
        assert_close(result_of(loaded_as_it_says("part")), model(WORDS).logits)
        streamvit.convert(saved(model), "whole/", target="hf", config="in", strict=True)
        assert_close(result_of(loaded_as_it_says("whole")), expected)

        # Without its config, it is the same model only by chance, so it is refused.
        accepting("unstated-settings", "in.pth", "bare/", target="hf", heads="3,language=4")

        # MindFormers cannot run here. A model of just the settings that it was told stands in.
        try:
            report = streamvit.convert("in", "out.ckpt", target="mindspore", strict=True)
        except streamvit.Error as error:
            outcomes[error.kind] += 1
            continue
        outcomes["same"] += 1
        assert_close(result_of(as_told(model, " ".join(report.notes))), expected, 2e-3)
    assert outcomes.keys() == {"same", "doubt", "unsupported"}
    assert outcomes["same"] >= 5


def as_told(model, notes):
    told = dict(word.strip(",.").split("=") for word in notes.split() if "=" in word)
    text = {"rope_theta": float(told["theta"]), "rms_norm_eps": float(told["rms_norm_eps"])}
    whole = {"vision_feature_layer": int(told["vision_feature_layer"])}
    whole["vision_feature_select_strategy"] = told["vision_feature_select_strategy"]
    plain = new_llava(
        language_config("qwen2" if "qkv_has_bias" in told else "llama", **text), **whole
    )
    streamvit.load_into(plain, "out.ckpt", target="hf")
    return plain


@pytest.mark.parametrize("target", ["jax", "big-vision", "aitemplate", "mindspore", "mae"])
def test_a_library_with_one_activation_takes_only_the_forms_of_gelu(target):
    source = folder_of(new_vit(hidden_act="gelu_new" if target == "mae" else "gelu"))
    warnings = streamvit.convert(source, "out.npz", target=target).warnings
    assert any("activation is gelu" in each for each in warnings)
    source = folder_of(new_vit(hidden_act="quick_gelu"))
    assert "activation of 'quick_gelu'" in refusal(source, target=target)


def test_openais_code_has_no_other_heads():
    assert "head width of 8" in refusal(folder_of(new_clip()), target="openai-clip")


def test_a_recipe_is_warned_of_what_a_built_in_dialect_refuses():
    Path("mine.toml").write_text('extends = "mindspore"')
    source = folder_of(new_language_model("mistral", sliding_window=3))
    [warning] = streamvit.convert(source, "out.ckpt", target="mine", recipe="mine.toml").warnings
    assert "window of 3" in warning


def test_a_type_that_is_not_known_is_carried_or_doubted():
    folder = Path(folder_of(new_vit()))
    config = config_in(folder) | {"model_type": "ours", "architectures": ["Ours"], "gain": [1, {}]}
    (folder / "config.json").write_text(json.dumps(config))
    streamvit.convert(folder, "out/", target="hf", image_size=12, strict=True)
    assert config_in() == config | {"image_size": 12}
    assert "model_type 'ours'" in accepting("lost-settings", folder, "out.pth", target="timm")[0]


def configs():
    """One of each form, with the weights that it describes."""
    pixels = {"size": {"shortest_edge": 9}, "crop_size": 8, "image_mean": [0.5] * 3, "resample": 2}
    yield new_llava(language_config("qwen2")), None, pixels
    yield new_vit(id2label=dict(enumerate("abcde"))), None, pixels
    arguments = {"num_heads": 3, "global_pool": "token", "act_layer": "gelu", "img_size": 8}
    inputs = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "crop_pct": 0.9, "crop_mode": "center"}
    timm = {"architecture": "vit_tiny_patch16_224", "model_args": arguments, "num_classes": 5}
    yield new_vit(), timm | {"pretrained_cfg": inputs, "label_names": list("abcde")}, None
    towers = {"vision_cfg": {"head_width": 8, "pool_type": "tok", "norm_kwargs": {"eps": 1e-5}}}
    towers |= {"text_cfg": {"heads": 3, "pool_type": "eos", "eos_id": 5}, "embed_dim": 7}
    yield new_clip(), {"model_cfg": towers, "preprocess_cfg": {"mean": [0.5] * 3}}, None
    params = {"dim": 32, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 40, "use_scaled_rope": True}
    yield new_language_model(), params, None


def mangled(node, generator):
    key = generator.choice(list(node))
    if isinstance(node[key], dict) and node[key] and generator.random() < 0.8:
        return node | {key: mangled(node[key], generator)}
    odd = [None, "", "x", -1, 0, 7, 1e300, True, [], [[]], ["x", 1], {}, {"x": {}}, 10**30]
    return node | {key: generator.choice(odd)}


@pytest.mark.slow
def test_a_config_with_any_value_in_any_field_is_taken_or_explained(is_full):
    rounds = 250 if is_full else 100
    generator, outcomes = random.Random(0), Counter()
    for number, (model, config, pixels) in enumerate(configs()):
        folder = Path(folder_of(model, str(number)))
        files = {"config.json": config or config_in(folder)}
        files |= {"preprocessor_config.json": pixels} if pixels else {}
        for _ in range(rounds):
            chosen = generator.choice(list(files))
            for name, content in files.items():
                (folder / name).write_text(
                    json.dumps(mangled(content, generator) if name == chosen else content)
                )
            target = generator.choice([None, "hf", "hf", "timm", "open-clip", "mindspore"])
            size = generator.choice([None, 12])
            try:
                streamvit.convert(folder, "out/", target=target, image_size=size, dry_run=True)
                outcomes["planned"] += 1
            except streamvit.Error:
                outcomes["refused"] += 1
    assert min(outcomes["planned"], outcomes["refused"]) > 0.8 * rounds


def test_a_guess_is_a_warning_until_it_is_stated():
    source, options = save(timm_vit()), {"target": "hf", "heads": 3, "strict": True}
    assert "does not state its epsilon" in refusal(source, "out/", **options)
    streamvit.convert(source, "out/", set={"activation": "gelu", "epsilon": 1e-6}, **options)

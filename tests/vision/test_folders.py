"""Folders that timm and open_clip load by local-dir:, and the settings that travel with them."""

import random
from collections import Counter
from contextlib import suppress
from copy import deepcopy

import open_clip
import pytest
import timm
import torch
import transformers
from timm.models.vision_transformer import checkpoint_filter_fn

import streamvit
from streamvit.dialects.catalogue import built_in
from streamvit.dialects.configs import timm as timm_config
from tests.support.checkpoints import refusal
from tests.support.doubts import accepting
from tests.support.models import assert_close, download, images, randomised, saved
from tests.support.transformers import (
    config_in,
    edit_config,
    folder_of,
    loaded_as_it_says,
    new_clip,
    new_vit,
    result_of,
)
from tests.vision.folders import (
    SMALL,
    from_open_clip,
    from_timm,
    open_clips_pixels,
    saved_by_open_clip,
    timm_folder,
    timms_pixels,
    transformers_pixels,
)

TEXT = torch.tensor([[1, 5, 29, 7], [1, 7, 29, 0]])


def open_clip_folder(folder="in", vision=None, text=None, **settings):
    sizes = {"layers": 2, "width": 24}
    config = {
        "embed_dim": 7,
        "vision_cfg": sizes | {"head_width": 8, "patch_size": 4, "image_size": 8} | (vision or {}),
        "text_cfg": sizes | {"heads": 2, "context_length": 4, "vocab_size": 30} | (text or {}),
        **settings,
    }
    pixels = {"mean": [0.2, 0.3, 0.4], "std": [0.5, 0.6, 0.7], "interpolation": "bilinear"}
    return saved_by_open_clip(open_clip.CLIP(**config), config, pixels, folder)


def embeddings(model):
    return torch.cat(model(images(8), TEXT)[:2])


@pytest.mark.network
def test_vit_base_names_a_picture_alike_in_timm_and_back():
    folder = download("google/vit-base-patch16-224")
    before = loaded_as_it_says(folder)
    expected = before(transformers_pixels(folder)).logits
    label = before.config.id2label[int(expected.argmax())]

    [warning] = streamvit.convert(folder, "timm/", target="timm").warnings
    assert "epsilon is 1e-12" in warning
    model = from_timm("timm")
    logits = model(timms_pixels(model))
    assert_close(logits, expected, 1e-3)
    assert model.pretrained_cfg["label_names"][int(logits.argmax())] == label

    streamvit.convert("timm", "back/", target="hf", strict=True)
    back = loaded_as_it_says("back")
    assert_close(back(transformers_pixels("back")).logits, expected)
    assert (back.config.id2label, back.config.layer_norm_eps) == (before.config.id2label, 1e-12)


def test_labels_and_a_crop_go_to_transformers_and_back():
    model = timm_folder(
        "deit_tiny_patch16_224", labels=list("abcde"), img_size=36, act_layer="silu"
    )
    streamvit.convert("in", "hf/", target="hf", strict=True)
    there = loaded_as_it_says("hf")
    assert (there.config.id2label[4], there.config.hidden_act) == ("e", "silu")
    assert_close(transformers_pixels("hf"), timms_pixels(model), 0.05)
    assert_close(there(timms_pixels(model)).logits, model(timms_pixels(model)))

    streamvit.convert("hf", "out/", target="timm", strict=True)
    assert torch.equal(timms_pixels(from_timm()), timms_pixels(model))
    assert from_timm().pretrained_cfg["label_names"] == list("abcde")


@pytest.mark.parametrize("target", ["timm", None])
@pytest.mark.parametrize("options", [{"dtype": "fp32"}, {"image_size": 16}, {"drop": "head.*"}])
def test_a_timm_folder_stays_one(target, options):
    model = timm_folder("vit_base_patch16_rpn_224")
    streamvit.convert("in", "out/", target=target, strict=True, **options)
    assert "block_fn='ResPostBlock'" in refusal("in", target="mmpretrain")
    if "drop" in options:
        model.reset_classifier(0)
    if size := options.get("image_size"):
        model.set_input_size((size, size))
        assert timms_pixels(from_timm()).shape[2:] == (size, size)
    assert_close(from_timm()(images(size or 8)), model(images(size or 8)))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", {"global_pool": "avg", "fc_norm": False}),
        ("eva_large_patch14_196", {"fc_norm": False}),
    ],
)
def test_a_mean_is_never_taken_for_a_class_token(name, arguments):
    timm_folder(name, **arguments)
    assert "pooling of 'avg'" in refusal("in", "out/", target="hf")
    assert "Set global_pool='avg'" in streamvit.convert("in", "out.pth", target="timm").warnings[0]


def test_what_the_names_of_timms_architectures_imply():
    table, checked = built_in()["timm"].tables[0], 0
    for name in timm.list_models(module=["vision_transformer", "deit"]):
        stated = timm_config.read({"architecture": name}, table)
        if stated.unknown:
            assert name.startswith(("aimv2", "beit3", "vit_dpwee")), name
            continue
        with torch.device("meta"):
            model = timm.create_model(name, depth=1, weight_init="skip")
        block = model.blocks[0]
        if type(block).__name__ not in ("Block", "ResPostBlock") or not hasattr(block.attn, "qkv"):
            continue  # Its tensors have other names.
        activation = timm.layers.get_act_layer(stated.facts["activation"])
        assert stated.defaults == {"width": model.embed_dim, "heads": block.attn.num_heads}, name
        assert (stated.facts["pooling"], stated.facts["epsilon"]) == (
            model.global_pool,
            block.norm1.eps,
        )
        assert type(block.mlp.act).__name__ == activation.__name__, name
        checked += 1
    assert checked > 140
    others = set(timm.list_models()) - set(timm.list_models(module=["vision_transformer", "deit"]))
    for name in others:
        with suppress(streamvit.Error):  # A refusal is as good as a warning.
            assert timm_config.read({"architecture": name}, table).unknown, name


def test_a_rotary_vit_is_not_taken_for_a_plain_one():
    model = timm_folder("vit_small_patch16_rope_ape_224")
    assert "vit_small_patch16_rope_ape_224" in refusal("in", "out/", target="hf")
    streamvit.convert("in", "out/", dtype="fp32", strict=True)
    assert_close(from_timm()(images(8)), model(images(8)))


def test_an_architecture_of_the_users_own_keeps_its_config():
    model = timm_folder()
    edit_config("in", lambda config: config | {"architecture": "our_vit"})
    assert "'our_vit'" in accepting("lost-settings", "in", "hf/", target="hf")[0]
    streamvit.convert("in", "out/", target="timm", image_size=16, strict=True)
    assert config_in()["model_args"] == config_in("in")["model_args"] | {"img_size": 16}
    edit_config("out", lambda config: config | {"architecture": "vit_tiny_patch16_224"})
    model.set_input_size((16, 16))
    assert_close(from_timm()(images(16)), model(images(16)))


@pytest.mark.parametrize("target", ["timm", None])
def test_a_tuned_model_under_the_config_of_its_base(target):
    timm_folder(folder="base")
    tuned = timm_folder(global_pool="avg")
    assert "pool_norm" in refusal(saved(tuned), "out/", target=target, config="base")
    tuned = timm_folder(init_values=1.0)
    streamvit.convert(saved(tuned), "out/", target=target, config="base")
    assert_close(from_timm()(images(8)), tuned(images(8)))


@pytest.mark.parametrize(
    ("settings", "is_held"),
    [({"image_mean": 0.0}, True), ({"do_rescale": False}, True), ({"do_pad": True}, False)],
)
def test_preprocessing_is_held_or_warned_of(settings, is_held):
    folder_of(new_vit(layer_norm_eps=1e-6))
    transformers.ViTImageProcessorPil(size=8, **settings).save_pretrained("in")
    assert bool(streamvit.convert("in", "out/", target="timm").warnings) != is_held
    if is_held:
        assert_close(timms_pixels(from_timm()), transformers_pixels("in"), 1e-4)
    assert timm.create_model("local-dir:out", pretrained=True, num_classes=9, in_chans=1)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "vit_base_patch16_siglip_224",
            "vit_giant_patch14_reg4_dinov2",
            "deit3_small_patch16_224",
        ),
        *("vit_base_patch16_clip_quickgelu_224", "vit_wee_patch16_reg1_gap_256"),
    ],
)
def test_a_bare_file_becomes_a_folder_that_timm_loads(name):
    model = randomised(timm.create_model(name, **SMALL, num_classes=5))
    given = {"activation": "quick_gelu"} if "quick" in name else {}
    report = streamvit.convert(saved(model), "out/", target="timm", heads=3, set=given)
    assert any("does not state its epsilon" in each for each in report.warnings)
    assert_close(from_timm()(images(8)), model(images(8)))


def test_without_heads_or_in_shards_a_timm_folder_comes_with_a_warning():
    source = saved(timm_folder())
    assert "--heads" in streamvit.convert(source, "a/", target="timm").warnings[0]
    assert "one safetensors" in streamvit.convert("in", "b/", max_shard_size=9000).warnings[0]


@pytest.mark.parametrize("is_trainers", [False, True])
@pytest.mark.parametrize("size", ["small", "giant"])
@pytest.mark.parametrize("registers", ["", "reg4_"])
def test_dinov2_as_meta_saves_it(size, registers, is_trainers):
    sizes = SMALL | {"embed_dim": 128, "num_heads": 2, "depth": 4}
    model = randomised(timm.create_model(f"vit_{size}_patch14_{registers}dinov2", **sizes))
    state = model.state_dict() | {
        "mask_token": torch.ones(1, 128),
        "pos_embed": torch.randn(1, 5, 128),
    }
    spelled = {"reg_token": "register_tokens"} | (
        {"fc1": "w12", "fc2": "w3"} if size == "giant" else {}
    )
    for old, new in spelled.items():
        state = {name.replace(old, new): each for name, each in state.items()}
    model = deepcopy(model)
    model.load_state_dict(checkpoint_filter_fn(dict(state), model))
    if is_trainers:
        for block in range(4):
            old, new = f"blocks.{block}.", f"chunks.{block // 2}.{block}."
            state = {name.replace(old, new): each for name, each in state.items()}
        state = {
            f"backbone.{name}".replace("chunks", "blocks"): each for name, each in state.items()
        }
        state = {"teacher": state | {"dino_head.mlp.0.weight": torch.ones(2)}}
    torch.save(state, "in.pth")
    report = streamvit.convert("in.pth", "out/", target="timm")
    assert (report.source_dialect, "64 wide" in " ".join(report.warnings)) == ("dinov2", True)
    torch.testing.assert_close(from_timm().state_dict(), model.state_dict())
    assert_close(from_timm()(images(8)), model(images(8)))


def test_deit_3():
    model = randomised(timm.create_model("deit3_small_patch16_224", **SMALL))
    state = model.state_dict()
    for number in "12":
        state = {
            name.replace(f"ls{number}.gamma", f"gamma_{number}"): each
            for name, each in state.items()
        }
    torch.save({"model": state}, "in.pth")
    streamvit.convert("in.pth", "out/", target="timm", heads=3)
    assert_close(from_timm()(images(8)), model(images(8)))


def test_an_open_clip_folder_goes_to_transformers_and_back():
    model = open_clip_folder()
    streamvit.convert("in", "hf/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says("hf")), embeddings(model))
    assert_close(transformers_pixels("hf"), open_clips_pixels("in"), 0.05)

    streamvit.convert("hf", "out/", target="open-clip", strict=True)
    assert_close(embeddings(from_open_clip()), embeddings(model))
    assert torch.equal(open_clips_pixels("out"), open_clips_pixels("in"))


def test_the_mean_of_an_open_clip_tower_goes_to_timm():
    model = open_clip_folder(vision={"pool_type": "avg"})
    [warning] = streamvit.convert("in", "out/", target="timm", part="vision").warnings
    assert "cannot hold 'visual.proj'" in warning
    assert_close(from_timm()(images(8)) @ model.visual.proj, model.visual(images(8)))


def draw(generator, choices, odds=0.25):
    return {
        key: generator.choice(each) for key, each in choices.items() if generator.random() < odds
    }


def timm_case(generator):
    choices = {
        "global_pool": ["avg", "max", "avgmax", "token"],
        "fc_norm": [True, False],
        "act_layer": ["silu", "gelu_tanh", "quick_gelu", "relu", "elu", "hard_swish"],
        **{key: [True, False] for key in ("qkv_bias", "no_embed_class", "pool_include_prefix")},
    }
    settings = draw(generator, choices)
    name = generator.choice(["vit_tiny_patch16_224"] * 3 + ["vit_base_patch16_clip_quickgelu_224"])
    is_ordinary = "tiny" in name and settings.keys() <= {"qkv_bias", "no_embed_class"}
    return timm_folder(name, **settings)(images(8)), ["hf", "timm"], is_ordinary


def open_clip_case(generator):
    both = {"norm_kwargs": [{"eps": 0.1}], "act_kwargs": [{"approximate": "tanh"}]}
    vision = draw(
        generator, both | {"pool_type": ["avg", "avg_all"], "final_ln_after_pool": [True]}
    )
    text = draw(generator, both | {"pool_type": ["last", "first", "eos"], "no_causal_mask": [True]})
    is_quick = generator.random() < 0.3 and "act_kwargs" not in vision | text
    model = open_clip_folder("in", vision, text | {"eos_id": 7}, quick_gelu=is_quick)
    return embeddings(model), ["hf", "open-clip"], (vision | text).keys() <= both.keys()


ENCODER = {
    "hidden_act": ["gelu", "gelu_new", "quick_gelu", "relu", "swish", "relu2", "laplace"],
    "layer_norm_eps": [1e-6, 1e-5, 0.1],
}


def vit_case(generator):
    settings = {"layer_norm_eps": 1e-6} | draw(generator, ENCODER | {"qkv_bias": [False]}, 0.4)
    model = new_vit(**settings)
    folder_of(model)
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("in")
    is_ordinary = settings["layer_norm_eps"] < 0.1 and "hidden_act" not in settings
    return result_of(model), ["timm", "hf"], is_ordinary


def clip_case(generator):
    vision, text = draw(generator, ENCODER), draw(generator, ENCODER | {"eos_token_id": [7, 29]})
    model = new_clip(vision, text | {"max_position_embeddings": 4})
    folder_of(model)
    transformers.CLIPImageProcessorPil(size=8, crop_size=8).save_pretrained("in")
    return result_of(model), ["open-clip", "hf"], "hidden_act" not in vision | text


RESULTS = {
    "hf": lambda folder: result_of(loaded_as_it_says(folder)),
    "timm": lambda folder: from_timm(folder)(images(8)),
    "open-clip": lambda folder: embeddings(from_open_clip(folder)),
}


@pytest.mark.parametrize("case", [timm_case, open_clip_case, vit_case, clip_case])
def test_no_setting_makes_a_silent_difference(case, monkeypatch, tmp_path_factory):
    generator, outcomes = random.Random(0), Counter()
    for _ in range(40):
        monkeypatch.chdir(tmp_path_factory.mktemp("draw"))
        expected, (away, home), is_ordinary = case(generator)
        streamvit.convert("in", "home/", target=home, strict=True)
        assert_close(RESULTS[home]("home"), expected)
        try:
            streamvit.convert("in", "away/", target=away, strict=True)
        except streamvit.Error as error:
            outcome = error.kind
        else:
            outcome = "same"
            assert_close(RESULTS[away]("away"), expected, 2e-5)
        assert outcome == "same" or not is_ordinary
        outcomes[outcome] += 1
    assert outcomes.keys() <= {"same", "doubt", "warning", "unsupported"}
    assert 8 <= outcomes["same"] < 40

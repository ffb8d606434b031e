"""Distilled DeiT and DINOv3, between transformers and timm."""

import pytest
import timm
import torch
import transformers

import streamvit
from streamvit.dialects.catalogue import built_in
from streamvit.dialects.configs import timm as timm_config
from tests.support import families
from tests.support.checkpoints import refusal
from tests.support.models import assert_close, images, loaded, randomised, saved
from tests.support.transformers import VISION, edit_config, folder_of, loaded_as_it_says
from tests.vision.folders import (
    PICTURE,
    SMALL,
    from_timm,
    timm_folder,
    timms_pixels,
    transformers_pixels,
)

DEIT = "deit_tiny_distilled_patch16_224"
DINOV3 = "vit_small_patch16_dinov3"
UNKNOWN = "this is timm's {}, which streamvit does not know"
GATED = {"use_gated_mlp": True, "hidden_act": "silu"}
PICTURES = images(8, 12)  # Unequal sides, so that a swap of the rotations' axes shows.


def deit(name="DeiTForImageClassificationWithTeacher", **settings):
    model = families.build(name, **VISION | {"num_labels": 5, "layer_norm_eps": 1e-6} | settings)
    folder_of(model)
    sizes = {"size": {"height": 12, "width": 12}, "crop_size": {"height": 8, "width": 8}}
    transformers.DeiTImageProcessorPil(**sizes).save_pretrained("in")
    return model


def dinov3(**settings):
    model = families.dinov3(**settings)
    folder_of(model)
    transformers.DINOv3ViTImageProcessor(size={"height": 12, "width": 12}).save_pretrained("in")
    return model


def warnings_of(*arguments, **options):
    return " ".join(streamvit.convert(*arguments, **options).warnings)


@pytest.mark.parametrize("settings", [{}, {"qkv_bias": False, "hidden_act": "silu"}])
def test_deit_goes_to_timm_and_back(settings):
    model = deit(**settings)
    streamvit.convert("in", "out/", target="timm", strict=True)
    assert_close(from_timm()(images(8)), model(images(8)).logits)
    assert_close(timms_pixels(from_timm()), transformers_pixels("in"))
    assert timm.create_model("local-dir:out", pretrained=True, num_classes=9)
    streamvit.convert("out", "back/", target="hf", strict=True)
    assert_close(loaded_as_it_says("back")(images(8)).logits, model(images(8)).logits)


def test_deits_processor_has_defaults_of_its_own():
    deit(image_size=224, patch_size=56)
    only_its_type = {"image_processor_type": "DeiTImageProcessor"}
    edit_config("in", lambda _: only_its_type, "preprocessor_config.json")
    streamvit.convert("in", "out/", target="timm", strict=True)
    assert_close(timms_pixels(from_timm()), transformers_pixels("in"))


def test_timms_deit_goes_to_transformers_and_back():
    model = timm_folder(DEIT)
    streamvit.convert("in", "hf/", target="hf", strict=True)
    there = loaded_as_it_says("hf")
    assert_close(there(images(8)).logits, model(images(8)))
    streamvit.convert(saved(there), "out.pth", target="timm")
    again = loaded(timm.create_model(DEIT, **SMALL, num_classes=5), "out.pth")
    assert_close(again(images(8)), model(images(8)))
    streamvit.convert(saved(model), "bare/", target="hf", heads=3)
    assert_close(loaded_as_it_says("bare")(images(8)).logits, model(images(8)))

    streamvit.convert("in", "larger/", target="timm", image_size=16, strict=True)
    model.set_input_size((16, 16))
    assert_close(from_timm("larger")(images(16)), model(images(16)))


def test_a_deit_with_one_head_goes_to_timm_only_without_it():
    model = deit("DeiTForImageClassification")
    assert "head_dist" in refusal("in", "out/", target="timm")
    streamvit.convert("in", "out/", target="timm", drop="classifier.*")
    assert_close(from_timm().forward_features(images(8)), model.deit(images(8))[0])


def test_a_config_is_of_a_distilled_deit_only_if_the_tensors_are():
    plain, distilled = timm_folder("deit_tiny_patch16_224", "plain"), timm_folder(DEIT)
    assert "not of a deit" in refusal(saved(distilled), "out/", target="timm", config="plain")
    assert "not of a vit" in refusal(saved(plain), "out/", target="timm", config="in")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        GATED,
        {"query_bias": False, "value_bias": False},
        {"num_register_tokens": 0, "rope_theta": 100.0},
        GATED | {"query_bias": False, "value_bias": False, "intermediate_size": 37},
    ],
)
def test_dinov3_goes_to_timm_and_back(settings):
    expected = dinov3(**settings)(PICTURES)
    streamvit.convert("in", "out/", target="timm", strict=True)
    assert_close(from_timm().forward_features(PICTURES), expected.last_hidden_state)
    assert_close(from_timm()(PICTURES), expected.pooler_output)
    processor = transformers.AutoImageProcessor.from_pretrained("in")
    assert_close(
        timms_pixels(from_timm()), processor(PICTURE, return_tensors="pt").pixel_values, 0.02
    )
    streamvit.convert("out", "back/", target="hf", strict=True)
    assert_close(loaded_as_it_says("back")(PICTURES)[0], expected.last_hidden_state)


@pytest.mark.parametrize("name", timm.list_models("*dinov3*", module="eva"))
def test_each_dinov3_of_timm_goes_to_transformers(name):
    [table, *_] = [each for each in built_in()["timm"].tables if each.family.name == "dinov3"]
    with torch.device("meta"):
        whole = timm.create_model(name, depth=1)
    sizes = {"width": whole.embed_dim, "heads": whole.blocks[0].attn.num_heads}
    assert timm_config.read({"architecture": name}, table).defaults == sizes

    model = timm_folder(name, num_classes=0)
    [warning] = streamvit.convert("in", "hf/", target="hf").warnings
    assert "pooling of 'avg'" in warning
    assert_close(loaded_as_it_says("hf")(PICTURES)[0], model.forward_features(PICTURES))
    streamvit.convert("in", "out/", target="timm", strict=True)
    assert_close(from_timm()(PICTURES), model(PICTURES))


def test_the_convnexts_of_dinov3_are_refused():
    model = timm.create_model("convnext_atto", depths=(1, 1, 1, 1))
    timm.models.save_for_hf(model, "in", safe_serialization=True)
    assert "fit no model" in refusal("in", "out/", target="hf")


@pytest.mark.parametrize("name", [f"{DINOV3}_qkvb", "vit_small_plus_patch16_dinov3"])
def test_a_state_dict_of_timms_dinov3(name):
    model = randomised(timm.create_model(name, **SMALL, num_classes=5))
    assert "its pooling" in warnings_of(saved(model), "out/", target="timm", heads=3)
    assert_close(from_timm()(PICTURES), model(PICTURES))
    assert "rotates Q and K" in warnings_of("in.pth", "hf/", target="hf", heads=3)
    there = loaded_as_it_says("hf")
    assert_close(there(PICTURES)[0], model.forward_features(PICTURES))

    is_gated = there.config.use_gated_mlp
    assert ("hidden_act='silu'" in warnings_of("in.pth", "hf.pth", target="hf")) == is_gated
    given = {"activation": "silu"} if is_gated else {}
    assert "global_pool='token'" in warnings_of(saved(there), "out.pth", target="timm", set=given)
    again = loaded(timm.create_model(name, **SMALL, global_pool="token"), "out.pth")
    assert_close(again(PICTURES), there(PICTURES).pooler_output)


@pytest.mark.parametrize(("target", "words"), [("timm", "rope_temperature"), ("hf", "rope_theta")])
def test_a_file_has_no_place_for_the_rotary_base(target, words):
    timm_folder(DINOV3, rope_temperature=30) if target == "hf" else dinov3()
    assert f"{words}=30" in warnings_of("in", "out.pth", target=target)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"key_bias": True}, "k_proj.bias"),
        ({"query_bias": False}, "q_bias"),
        ({"value_bias": False}, "v_bias"),
        ({"proj_bias": False}, "proj.bias"),
        ({"mlp_bias": False}, "bias"),
        ({"hidden_act": "relu"}, "activation of 'relu'"),
        ({"use_gated_mlp": True}, "its gate has SiLU"),
    ],
)
def test_a_dinov3_that_timm_cannot_build_is_refused(settings, words):
    dinov3(**settings)
    assert words in refusal("in", "out/", target="timm")


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"layer_norm_eps": 0.1}, "eps=0.1"), ({"hidden_act": "gelu_new"}, "differ slightly")],
)
@pytest.mark.parametrize("output", ["out/", "out.pth"])
def test_a_setting_that_timms_config_lacks_is_warned_of(settings, words, output):
    dinov3(**settings)
    # A folder would load with timm's own epsilon, and no word.
    accept = ["lost-settings"] * (output == "out/" and "eps" in words)
    assert words in warnings_of("in", output, target="timm", accept=accept)


@pytest.mark.parametrize(
    "arguments",
    [
        {"rope_temperature": 30, "num_reg_tokens": 0},
        {"rope_type": "dinov3", "rope_rotate_half": True, "rope_grid_indexing": "ij"},
        {"rope_rescale_coords": 2.0, "use_fc_norm": False},
    ],
)
def test_arguments_of_timms_dinov3_that_transformers_holds(arguments):
    model = timm_folder(DINOV3, num_classes=0, global_pool="token", **arguments)
    streamvit.convert("in", "out/", target="hf", strict=True)
    assert_close(loaded_as_it_says()(PICTURES).pooler_output, model(PICTURES))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rope_rotate_half": False}, "no place for the source's rope_rotate_half=False"),
        ({"rope_type": "cat"}, "no place for the source's rope_type='cat'"),
        ({"rope_grid_offset": 1.0}, "no place for the source's rope_grid_offset=1.0"),
        ({"rope_grid_indexing": "xy"}, "no place for the source's rope_grid_indexing='xy'"),
        ({"use_rot_pos_emb": False}, "no place for the source's use_rot_pos_emb=False"),
        ({"use_post_norm": True, "init_values": None}, UNKNOWN.format(DINOV3)),
        ({"use_abs_pos_emb": True}, UNKNOWN.format(DINOV3)),
        ({"swiglu_mlp": True}, "mlp_width is 192 according to the shape of 'blocks.0.mlp.fc1"),
        ({"qk_norm": True}, UNKNOWN.format(DINOV3)),
    ],
)
def test_arguments_of_timms_dinov3_that_are_refused(arguments, cause):
    timm_folder(DINOV3, num_classes=0, global_pool="token", **arguments)
    assert cause in refusal("in", "out/", target="hf")


@pytest.mark.parametrize("name", ["vit_small_patch16_rope_224", "eva02_tiny_patch14_224"])
def test_another_vit_with_rope_is_not_taken_for_dinov3(name):
    timm_folder(name, init_values=1.0)
    assert UNKNOWN.format(name) in refusal("in", "out/", target="hf")

"""SigLIP between transformers, timm, open_clip and big_vision."""

from copy import deepcopy

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from open_clip.convert import load_big_vision_weights

import streamvit
from streamvit.dialects.catalogue import built_in
from streamvit.dialects.configs import open_clip as open_clip_config
from tests.support import families
from tests.support.checkpoints import assert_same, read, refusal
from tests.support.doubts import accepting
from tests.support.models import assert_close, frozen, images, loaded, randomised, saved
from tests.support.transformers import VISION, WORDS, config_in, folder_of, loaded_as_it_says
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

TOWER = "vit_base_patch16_siglip_224"
ARGUMENTS = SMALL | {"mlp_ratio": 1.67, "act_layer": "gelu_tanh"}
KINDS = ["Siglip", "Siglip2"]
HEADS = "vision=3,text=3"


def in_transformers(kind="Siglip", size=8, **vision):
    """With its folder."""
    sizes = {"num_patches": 4} if kind == "Siglip2" else {"image_size": size}
    model = families.siglip(kind, **sizes, **vision)
    folder_of(model)
    processor = transformers.SiglipImageProcessorPil(size={"height": size, "width": size})
    processor.save_pretrained("in")
    return model


def open_clips_config(vision=(), text=(), **whole):
    """That of a released model, with the sizes of `families.siglip`."""
    config = open_clip.get_model_config("ViT-B-16-SigLIP2") | {"embed_dim": 24} | whole
    config["vision_cfg"] |= {"image_size": 8, "timm_model_kwargs": ARGUMENTS | dict(vision)}
    config["text_cfg"] |= {"width": 12, "heads": 3, "layers": 2, "mlp_ratio": 1.67}
    config["text_cfg"] |= {"vocab_size": 40, "context_length": 12} | dict(text)
    return config


def new_open_clip(config=None):
    config = deepcopy(config or open_clips_config())
    del config["custom_text"]
    return frozen(open_clip.CustomTextCLIP(**config))


def in_open_clip(**settings):
    config = open_clips_config(**settings)
    pixels = {"mean": [0.2, 0.3, 0.4], "std": [0.5] * 3, "resize_mode": "squash"}
    return saved_by_open_clip(new_open_clip(config), config, pixels)


def result_of(model, size=8):
    """Both embeddings, and the logits, which have the scale and the bias in them."""
    if isinstance(model, transformers.PreTrainedModel):
        return families.result_of(model, size)
    parts = (*model(images(size), WORDS)[:2], model.get_logits(images(size), WORDS)[0])
    return torch.cat([each.flatten() for each in parts])


def pooled(model, size=8):
    is_flat = model.config.model_type.startswith("siglip2")
    inputs = families.patches(images(size)).values() if is_flat else [images(size)]
    return getattr(model, "vision_model", model)(*inputs).pooler_output


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_of_transformers_goes_to_open_clip_and_back(kind):
    model = in_transformers(kind)
    streamvit.convert("in", "out/", target="open-clip", strict=True)
    assert_close(result_of(from_open_clip()), result_of(model))
    assert_close(open_clips_pixels("out"), transformers_pixels("in"))
    streamvit.convert("out", "back/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says("back")), result_of(model))
    assert torch.equal(transformers_pixels("back"), transformers_pixels("in"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_of_transformers_goes_to_timm_and_back(kind):
    model = in_transformers(kind)
    streamvit.convert("in", "out/", target="timm", strict=True)
    assert_close(from_timm()(images(8)), pooled(model))
    assert_close(timms_pixels(from_timm()), transformers_pixels("in"))
    streamvit.convert("out", "back/", target="hf", strict=True)
    assert_close(pooled(loaded_as_it_says("back")), pooled(model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_of_transformers_fills_the_others(kind):
    model = in_transformers(kind)
    # Only its config tells the size of a flat patch.
    config = "in" if kind == "Siglip2" else None
    tower = timm.create_model(TOWER, **ARGUMENTS, num_classes=0)
    report = streamvit.convert(saved(model), "timm.pth", target="timm", config=config)
    assert "act_layer='gelu_tanh'" in " ".join(report.warnings)
    assert_close(loaded(tower, "timm.pth")(images(8)), pooled(model))
    report = streamvit.convert("in.pth", "both.pth", target="open-clip", config=config)
    assert "approximate='tanh'" in " ".join(report.warnings)
    assert_close(result_of(loaded(new_open_clip(), "both.pth")), result_of(model))


def test_state_dicts_of_the_others_fill_transformers():
    model = randomised(new_open_clip())
    streamvit.convert(saved(model), "both.pth", target="hf")
    assert_close(result_of(loaded(families.siglip(), "both.pth")), result_of(model))
    options = {"target": "hf", "set": "activation=gelu_tanh"}
    streamvit.convert("in.pth", "both/", heads=HEADS, **options)
    assert_close(result_of(loaded_as_it_says("both")), result_of(model))
    streamvit.convert(saved(model.visual.trunk), "tower/", heads=3, **options)
    assert_close(pooled(loaded_as_it_says("tower")), model.visual(images(8)))


def test_with_its_config_naflex_comes_back_as_itself():
    model = in_transformers("Siglip2")
    streamvit.convert("in", "out.pth", target="open-clip")
    streamvit.convert("out.pth", "back/", target="hf", config="in", strict=True)
    assert type(loaded_as_it_says("back")) is type(model)
    assert_close(result_of(loaded_as_it_says("back")), result_of(model))


def test_naflexs_processor_is_warned_of_and_follows_the_image_size():
    in_transformers("Siglip2")
    transformers.Siglip2ImageProcessorPil(patch_size=4, max_num_patches=4).save_pretrained("in")
    [warning] = streamvit.convert("in", "out/", target="timm").warnings
    assert "Siglip2ImageProcessor" in warning
    streamvit.convert("in", "larger/", target="hf", image_size=16)
    assert transformers_pixels("larger").shape == (1, 16, 48)


@pytest.mark.parametrize("target", ["timm", "open-clip"])
def test_pictures_that_are_no_whole_number_of_patches(target):
    """So400m takes 384 pixels in patches of 14."""
    model = in_transformers(size=10)
    streamvit.convert("in", "out/", target=target, strict=True)
    pixels = timms_pixels(from_timm()) if target == "timm" else open_clips_pixels("out")
    tower = from_timm() if target == "timm" else from_open_clip().visual
    expected = model.vision_model(transformers_pixels("in")).pooler_output
    assert_close(tower(pixels), expected)
    streamvit.convert("out", "back/", target="hf", strict=True)
    assert torch.equal(transformers_pixels("back"), transformers_pixels("in"))


def test_image_size_reaches_open_clips_config():
    model = in_transformers()
    streamvit.convert(
        "in", "out/", target="open-clip", image_size=16, resize="bicubic", strict=True
    )
    expected = model.vision_model(images(16), interpolate_pos_encoding=True).pooler_output
    assert_close(from_open_clip().visual(images(16)), expected)
    assert open_clips_pixels("out").shape[2:] == (16, 16)


def test_a_tower_without_its_pooling_head():
    model = families.build("SiglipVisionModel", **VISION, vision_use_head=False)
    streamvit.convert(folder_of(model), "out/", target="timm")
    assert_close(from_timm().forward_features(images(8)), model(images(8))[0])
    tower = timm_folder("vit_base_patch16_siglip_gap_224", "gap", num_classes=0)
    streamvit.convert("gap", "hf/", target="hf", strict=True)
    assert_close(loaded_as_it_says("hf")(images(8))[0], tower.forward_features(images(8)))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"vision": {"act_layer": "gelu"}, "text": {"act_kwargs": None}}, None),
        ({"text": {"act_kwargs": None}, "quick_gelu": True}, None),
        ({"vision": {"act_layer": "silu"}, "text": {"norm_kwargs": {"eps": 0.1}}}, None),
        ({"vision": {"act_layer": "elu"}}, "act_layer='elu'"),
        ({"text": {"no_causal_mask": False}}, "no_causal_mask=False"),
        ({"text": {"use_pad_mask": True, "pad_id": 9}}, "use_pad_mask=True"),
        ({"text": {"pool_type": "argmax"}}, "pooling of 'argmax'"),
        ({"text": {"pool_type": "eos", "eos_id": 9}}, "pooling of 'eos'"),
    ],
)
def test_open_clips_settings_are_held_or_refused(settings, words):
    model = in_open_clip(**settings)
    streamvit.convert("in", "home/", target="open-clip", strict=True)
    assert_close(result_of(from_open_clip("home")), result_of(model))
    streamvit.convert("in", "timm/", target="timm", strict=True)
    assert_close(from_timm("timm")(images(8)), model.visual(images(8)))
    if words:
        assert words in refusal("in", "out/", target="hf")
        assert refusal("in", "out.npz", target="big-vision")
    else:
        streamvit.convert("in", "out/", target="hf", strict=True)
        assert_close(result_of(loaded_as_it_says()), result_of(model))


def test_a_tower_of_other_blocks_is_not_taken_for_a_plain_one():
    config = open_clips_config({"class_token": False, "qkv_bias": True, "fc_norm": False})
    config["vision_cfg"]["timm_model_name"] = "vit_base_patch16_rpn_224"
    config["vision_cfg"]["timm_model_kwargs"] |= {"init_values": None}
    saved_by_open_clip(new_open_clip(config), config, {})
    assert "ResPostBlock" in refusal("in", "out/", target="hf")
    assert "ResPostBlock" in accepting("lost-settings", "in", target="timm")[0]


def test_an_epsilon_that_open_clips_tower_lacks():
    in_transformers(layer_norm_eps=0.1)
    assert "epsilon of 0.1" in refusal("in", "out/", target="open-clip")
    in_transformers(layer_norm_eps=1e-5)
    [warning] = streamvit.convert("in", "out/", target="open-clip").warnings
    assert "1e-05" in warning


def test_what_open_clips_own_configs_imply():
    [table] = [each for each in built_in()["open-clip"].tables if each.family.name == "siglip"]
    names = [each for each in open_clip.list_models() if "-SigLIP" in each]
    assert len(names) > 25
    for name in names:
        config = open_clip.get_model_config(name)
        stated, vision = open_clip_config.read(config, table), config["vision_cfg"]
        assert bool(stated.unknown) == ("naflex" in name), name
        if not stated.unknown:
            with torch.device("meta"):
                tower = timm.create_model(vision["timm_model_name"], depth=1, weight_init="skip")
            block, facts = tower.blocks[0], stated.defaults | stated.facts
            activation = timm.layers.get_act_layer(facts["vision.activation"])
            assert type(block.mlp.act).__name__ == activation.__name__, name
            assert facts["vision.heads"] == block.attn.num_heads, name
            assert not [fact for fact in facts if fact.endswith("_options")], name


def test_timms_naflex_class_is_refused():
    sizes = {key: SMALL[key] for key in SMALL if key != "img_size"}
    model = timm.create_model("naflexvit_base_patch16_siglip", **sizes)
    assert "embeds." in refusal(saved(model), "out/", target="hf", heads=3)


@pytest.mark.parametrize("kind", KINDS)
def test_big_visions_file_loads_in_open_clip_and_in_timm(kind):
    model = in_transformers(kind)
    streamvit.convert("in", "out.npz", target="big-vision", strict=True)
    both = new_open_clip()
    load_big_vision_weights(both, "out.npz")
    assert_close(result_of(both), result_of(model))
    streamvit.convert("in", "tower.npz", target="big-vision", part="vision", strict=True)
    tower = frozen(timm.create_model(TOWER, **ARGUMENTS, num_classes=0))
    np.savez("released.npz", **{f"params/img/{k}": v for k, v in np.load("tower.npz").items()})
    tower.load_pretrained("released.npz")
    assert_close(tower(images(8)), pooled(model))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_big_visions_released_form_is_read_as_open_clip_reads_it(is_scanned):
    in_transformers()
    streamvit.convert("in", "ours.npz", target="big-vision")
    arrays = {f"params/{name}": each for name, each in np.load("ours.npz").items()}
    for name in [each for each in arrays if "encoderblock_0" in each and is_scanned]:
        blocks = [arrays.pop(name.replace("block_0", f"block_{n}")) for n in range(2)]
        arrays[name.replace("encoderblock_0", "encoderblock")] = np.stack(blocks)
    np.savez("released.npz", **arrays)
    model = new_open_clip()
    load_big_vision_weights(model, "released.npz")

    streamvit.convert("released.npz", "hf/", target="hf", strict=True)
    assert_close(result_of(loaded_as_it_says("hf")), result_of(model))
    assert_same(read("hf"), read("in"))
    assert config_in("hf")["text_config"]["num_attention_heads"] == 3
    [warning] = streamvit.convert("released.npz", "out/", target="open-clip").warnings
    assert "preprocessing" in warning
    assert_close(result_of(from_open_clip()), result_of(model))


@pytest.mark.parametrize("target", ["hf", "timm", "open-clip"])
def test_a_pooling_head_of_its_own_width_is_refused(target):
    state = randomised(new_open_clip()).state_dict()
    mlp = "visual.trunk.attn_pool.mlp."
    state |= {mlp + name: state[mlp + name][:7] for name in ("fc1.weight", "fc1.bias")}
    state[f"{mlp}fc2.weight"] = state[f"{mlp}fc2.weight"][:, :7]
    assert "as wide as a block's" in refusal(state, "out/", target=target, heads=HEADS)

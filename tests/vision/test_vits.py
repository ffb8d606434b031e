"""Forward passes of tiny random ViTs, in the real libraries on both sides."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.layers import SwiGLUPacked

import streamvit
from tests.support.models import assert_close, frozen, images, loaded, pretrained, randomised, saved
from tests.vision.consumers import (
    CLASS_TOKEN,
    NEW,
    Shape,
    logits,
    new_mmpretrain,
    new_mmseg,
    new_timm,
    new_torchvision,
)

TINY = Shape()
HEADLESS = replace(TINY, classes=0)
IMAGES = images(16)


def converted(source, target, model, **options):
    streamvit.convert(source, "out.pth", target=target, overwrite=True, **options)
    return loaded(model, "out.pth")


@pytest.mark.parametrize(("source", "target"), list(permutations(NEW, 2)))
def test_every_pair_of_libraries(source, target):
    before = randomised(NEW[source](TINY))
    if target == "hf":
        streamvit.convert(saved(before), "out/", target="hf", heads=3, set={"epsilon": 1e-6})
        if source == "mmseg":
            after = pretrained(transformers.ViTModel, "out", add_pooling_layer=False)
            assert_close(after(IMAGES)[0][:, 0], CLASS_TOKEN[source](before, IMAGES))
            return
        after = pretrained(transformers.AutoModelForImageClassification, "out")
    else:
        after = converted(
            saved(before), target, NEW[target](HEADLESS if source == "mmseg" else TINY)
        )
    assert_close(CLASS_TOKEN[target](after, IMAGES), CLASS_TOKEN[source](before, IMAGES))
    if "mmseg" not in (source, target):
        assert_close(logits(after, IMAGES), logits(before, IMAGES))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("jax", {}),
        ("big-vision", {"no_embed_class": True}),
        ("big-vision", {"class_token": False, "global_pool": "avg", "fc_norm": False}),
        ("big-vision", {"class_token": False, "global_pool": "map"}),
    ],
)
def test_timms_own_loader_reads_our_jax_files(target, options):
    before = randomised(new_timm(TINY, **options))
    # timm knows big_vision's files by this prefix.
    streamvit.convert(saved(before), "out.npz", target=target, heads=3)
    if target == "big-vision":
        streamvit.convert("out.npz", "out.npz.npz", rename={"": "params/"})
    after = frozen(new_timm(TINY, **options))
    after.load_pretrained("out.npz" if target == "jax" else "out.npz.npz")
    for name, value in after.state_dict().items():
        assert torch.equal(value, before.state_dict()[name]), name
    assert_close(after(IMAGES), before(IMAGES))
    back = converted("out.npz", "timm", new_timm(TINY, **options))
    torch.testing.assert_close(back.state_dict(), after.state_dict(), atol=0, rtol=0)
    assert torch.equal(back(IMAGES), after(IMAGES))


def test_jax_to_mmseg_with_the_settings_of_the_summary():
    before = randomised(new_timm(TINY, act_layer="gelu_tanh"))
    streamvit.convert(saved(before), "jax.npz", target="jax", heads=3)
    notes = " ".join(streamvit.convert("jax.npz", "out.pth", target="mmseg").notes)
    assert "act_cfg=dict(type='GELU', approximate='tanh')" in notes
    assert "eps=1e-06" in notes
    after = loaded(new_mmseg(TINY, act_cfg={"type": "GELU", "approximate": "tanh"}), "out.pth")
    assert_close(CLASS_TOKEN["mmseg"](after, IMAGES), CLASS_TOKEN["timm"](before, IMAGES))


@pytest.mark.parametrize("there", ["big-vision", "mmseg"])
def test_the_class_tokens_position_moves_without_changing_the_function(there):
    stays_out = there == "mmseg"
    before = randomised(new_timm(HEADLESS, no_embed_class=stays_out))
    report = streamvit.convert(saved(before), "there.npz", target=there, heads=3)
    assert len(report.changed) == (1 if stays_out else 2)
    after = converted("there.npz", "timm", new_timm(HEADLESS, no_embed_class=not stays_out))
    assert_close(after(IMAGES), before(IMAGES))


@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize("registers", [0, 4])
@pytest.mark.parametrize("no_embed_class", [False, True])
def test_dinov2_between_timm_and_transformers(no_embed_class, registers, swiglu):
    options = {"init_values": 1.0, "reg_tokens": registers}
    if swiglu:
        options |= {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "mlp_ratio": 16 / 3}
    before = randomised(new_timm(HEADLESS, no_embed_class=no_embed_class, **options))
    tokens = before.forward_features(IMAGES)
    report = streamvit.convert(saved(before), "hf/", target="hf", heads=3)
    assert list(report.generated) == ["embeddings.mask_token"]
    assert_close(pretrained(transformers.AutoModel, "hf")(IMAGES).last_hidden_state, tokens)
    back = converted("hf", "timm", new_timm(HEADLESS, no_embed_class=registers > 0, **options))
    assert_close(back.forward_features(IMAGES), tokens)


@pytest.mark.parametrize(
    ("in_timm", "in_mmpretrain"),
    [
        ({"global_pool": "avg"}, {"out_type": "avg_featmap", "final_norm": False}),
        ({"init_values": 1.0}, {"layer_scale_init_value": 1.0}),
        ({"pre_norm": True}, {"pre_norm": True}),
        ({"qkv_bias": False}, {"qkv_bias": False}),
        (
            {"class_token": False, "global_pool": "avg"},
            {"with_cls_token": False, "out_type": "avg_featmap", "final_norm": False},
        ),
    ],
    ids=str,
)
def test_variants_in_mmpretrain(in_timm, in_mmpretrain):
    before = randomised(new_timm(TINY, **in_timm))
    after = converted(saved(before), "mmpretrain", new_mmpretrain(TINY, **in_mmpretrain))
    assert_close(after(IMAGES), before(IMAGES))


def test_pre_logits_go_with_their_head():
    before = randomised(new_torchvision(TINY, representation_size=7))
    after = converted(saved(before), "mmpretrain", new_mmpretrain(TINY, head={"hidden_dim": 7}))
    assert_close(after(IMAGES), before(IMAGES))

    streamvit.convert("in.pth", "hf/", target="hf", heads=3, set="epsilon=1e-6")
    pooled = pretrained(transformers.ViTModel, "hf")(IMAGES).pooler_output
    assert_close(before.heads.head(pooled), before(IMAGES))

    report = streamvit.convert("in.pth", "timm.pth", target="timm")
    assert "it needs heads.pre_logits.weight" in report.dropped["heads.head.weight"]
    loaded(new_timm(HEADLESS), "timm.pth")


def test_global_pool_loads_strictly_in_timm():
    before = randomised(new_timm(HEADLESS))
    after = converted(
        saved(before), "timm", new_timm(HEADLESS, global_pool="avg"), global_pool=True
    )
    before.norm = torch.nn.Identity()
    mean = before.forward_features(IMAGES)[:, 1:].mean(1)
    assert_close(after(IMAGES), torch.nn.functional.layer_norm(mean, [24], eps=1e-6))


@pytest.mark.parametrize("options", [{}, {"class_token": False, "global_pool": "avg"}], ids=str)
@pytest.mark.parametrize("backend", ["cuda", "rocm"])
def test_aitemplate_has_timms_parameters(backend, options):
    before = randomised(new_timm(TINY, **options))
    streamvit.convert(saved(before), "out.pkl", target="aitemplate", set={"backend": backend})
    expected = {name.replace(".", "_"): value.half() for name, value in before.named_parameters()}
    kernel = expected["patch_embed_proj_weight"].permute(0, 2, 3, 1)
    expected["patch_embed_proj_weight"] = torch.nn.functional.pad(kernel, (0, backend == "cuda"))
    found = np.load("out.pkl", allow_pickle=True)
    assert found.keys() == expected.keys()
    for name, value in found.items():
        np.testing.assert_array_equal(value, expected[name].numpy(), strict=True)

    after = converted("out.pkl", "timm", new_timm(TINY, **options), dtype="float32")
    assert torch.equal(after(IMAGES), before.half().float()(IMAGES))


@pytest.mark.parametrize("size", [(8, 8), (28, 28), (12, 36)])
@pytest.mark.parametrize("library", ["timm", "torchvision", "mmseg", "mmpretrain"])
def test_resizing_is_each_librarys_own(library, size):
    from mmpretrain.models.utils import resize_pos_embed
    from mmseg.models import VisionTransformer
    from torchvision.models.vision_transformer import interpolate_embeddings

    before = randomised(new_timm(replace(TINY, image=20)))
    old, grid = before.pos_embed, (size[0] // 4, size[1] // 4)
    if library == "torchvision" and size[0] != size[1]:
        with pytest.raises(streamvit.Error, match="only a square grid"):
            streamvit.stream(saved(before), target=library, image_size=size)
        return
    expected = {
        "timm": lambda: timm.layers.resample_abs_pos_embed(old, list(grid)),
        "torchvision": lambda: interpolate_embeddings(size[0], 4, {"encoder.pos_embedding": old})[
            "encoder.pos_embedding"
        ],
        "mmseg": lambda: VisionTransformer.resize_pos_embed(old, grid, (5, 5), "bicubic"),
        "mmpretrain": lambda: resize_pos_embed(old, (5, 5), grid),
    }[library]()
    tensors = streamvit.stream(saved(before), target=library, image_size=size)
    [found] = [tensor.torch() for tensor in tensors if "pos_embed" in tensor.name]
    assert_close(found, expected)


@pytest.mark.parametrize("options", [{"reg_tokens": 4}, {"no_embed_class": True}], ids=str)
def test_a_resized_timm_model_is_the_one_that_resizes_itself(options):
    before = randomised(new_timm(TINY, dynamic_img_size=True, **options))
    after = new_timm(replace(TINY, image=(12, 28)), **options).eval()
    report = streamvit.load_into(after, before.state_dict(), image_size="12x28")
    assert list(report.changed) == ["pos_embed"]
    assert_close(after(images(12, 28)), before(images(12, 28)))

import numpy as np
import pytest

import streamvit
from tests.support.checkpoints import assert_same, read, refusal, save, timm_vit, without


def without_a_class_token(patches):
    return without(timm_vit(pos_embed=(1, patches, 12)), "cls_token")


@pytest.mark.parametrize(("channels", "padded"), [(1, 4), (3, 4), (4, 4), (5, 8), (8, 8), (9, 9)])
def test_cuda_pads_the_kernel_and_reading_strips_it(channels, padded):
    weights = timm_vit(patch_embed__proj__weight=(12, channels, 4, 4))
    kernel = weights["patch_embed.proj.weight"].astype("f2").transpose(0, 2, 3, 1)
    written = read(weights, target="aitemplate")
    expected = np.pad(kernel, [(0, 0)] * 3 + [(0, padded - channels)])
    np.testing.assert_array_equal(written["patch_embed_proj_weight"], expected, strict=True)
    assert_same(read(written, target="timm"), {name: v.astype("f2") for name, v in weights.items()})
    on_rocm = read(weights, target="aitemplate", set="backend=ROCm")
    np.testing.assert_array_equal(on_rocm["patch_embed_proj_weight"], kernel, strict=True)


def test_the_batch_constants():
    report = streamvit.convert(save(timm_vit()), "out.pkl", target="aitemplate", set={"batch": 3})
    written = np.load("out.pkl", allow_pickle=True)
    expected = {f"blocks_{block}_attn_cu_length": np.int32([0, 17, 34, 51]) for block in (0, 1)}
    expected["cls_token_mask"] = np.zeros((3, 1, 12), "f2")
    assert_same({name: written[name] for name in report.generated}, expected)
    assert streamvit.convert("out.pkl", "back.pth", target="timm").dropped.keys() == expected.keys()
    on_rocm = read(timm_vit(), target="aitemplate", set=["batch=3", "backend=rocm"])
    assert on_rocm.keys() & expected.keys() == {"cls_token_mask"}


@pytest.mark.parametrize(
    ("patches", "batch", "heads", "uses_flash"),
    [(9, 1, None, True), (16, 1, 3, False), (576, 2, None, False), (576, 3, 3, False)],
)
def test_offsets_are_written_only_for_flash_attention(patches, batch, heads, uses_flash):
    options = {"target": "aitemplate", "set": {"batch": batch}, "heads": heads}
    written = read(without_a_class_token(patches), **options)
    assert ("blocks_0_attn_cu_length" in written) == uses_flash
    assert "cls_token_mask" not in written


def test_a_dtype_of_the_users_is_honoured_with_a_warning():
    report = streamvit.convert(save(timm_vit()), "out.npz", target="aitemplate", dtype="fp32")
    assert np.load("out.npz")["head_bias"].dtype == np.float32
    assert "aitemplate expects float16" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("weights", "options", "cause"),
    [
        (without_a_class_token(16), {"set": "batch=1"}, "--heads"),
        (timm_vit(), {"global_pool": True}, "only in a model without a class token"),
        (timm_vit(), {"image_size": "8x16"}, "square"),
        (timm_vit(), {"set": "backend=metal"}, "cuda, rocm"),
        (timm_vit(), {"set": "batch=0"}, "whole number"),
        (timm_vit(), {"set": "bacth=1"}, "Did you mean batch"),
        (timm_vit(), {"set": "batch"}, "with = between"),
        (timm_vit() | {"head.bias": np.full(5, 7e4, "f4")}, {}, "70000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(weights, options, cause):
    assert cause in refusal(save(weights), target="aitemplate", **options)

"""A tiny random CLIP, in open_clip, transformers, timm and mmseg."""

import open_clip
import pytest
import torch
import transformers
from open_clip.model import resize_pos_embed

import streamvit
from tests.support.models import assert_close, frozen, images, loaded, pretrained, randomised, saved
from tests.vision.consumers import CLASS_TOKEN, Shape, new_mmseg, new_timm

TOWER = Shape(width=128, heads=2, classes=0, epsilon=1e-5)
IMAGES = images(16)
TEXT = torch.tensor([[48, 5, 9, 49, 0, 0, 0], [48, 7, 49, 0, 0, 0, 0]])


def new_clip(quick_gelu=True, image=16):
    vision = {"layers": 2, "width": 128, "patch_size": 4, "image_size": image}
    text = {"context_length": 7, "vocab_size": 50, "width": 64, "heads": 1, "layers": 3}
    return open_clip.CLIP(12, vision, text, quick_gelu=quick_gelu)


def assert_same_clip(model, in_transformers):
    result = in_transformers(input_ids=TEXT, pixel_values=IMAGES)
    image, text, scale = model(IMAGES, TEXT)
    assert_close(result.image_embeds, image)
    assert_close(result.text_embeds, text)
    assert torch.equal(in_transformers.logit_scale.exp(), scale)


@pytest.mark.parametrize(
    ("quick_gelu", "options"),
    [
        (True, {"source_dialect": "openai-clip"}),
        (False, {"heads": "vision=2,text=1", "set": "activation=gelu"}),
    ],
)
def test_to_transformers_and_back(quick_gelu, options):
    before = randomised(new_clip(quick_gelu))
    streamvit.convert(saved(before), "hf/", target="hf", **options)
    in_transformers = pretrained(transformers.AutoModel, "hf")
    assert_same_clip(before, in_transformers)

    in_transformers.save_pretrained("saved")
    report = streamvit.convert("saved", "back.pth", target="open-clip")
    assert f"Set quick_gelu={quick_gelu}." in " ".join(report.notes)
    assert_same_clip(loaded(new_clip(quick_gelu), "back.pth"), in_transformers)


def test_openais_files_state_their_heads_and_activation():
    before = randomised(new_clip())
    sizes = {"input_resolution": 16, "context_length": 7, "vocab_size": 50}
    torch.save(before.state_dict() | {name: torch.tensor(n) for name, n in sizes.items()}, "in.pt")
    report = streamvit.convert("in.pt", "hf/", target="hf")
    assert (report.source_dialect, set(report.dropped)) == ("openai-clip", set(sizes))
    in_transformers = pretrained(transformers.CLIPModel, "hf")
    assert_same_clip(before, in_transformers)

    streamvit.convert("hf", "back.pt", target="openai-clip")
    assert_same_clip(loaded(new_clip(), "back.pt"), in_transformers)


@pytest.mark.parametrize("whole", [False, True])
def test_the_tower_in_timm_mmseg_and_transformers(whole):
    clip = randomised(new_clip())
    source = saved(clip if whole else clip.visual)
    expected = clip.visual(IMAGES)
    options = {"source_dialect": "openai-clip"}

    in_timm = new_timm(TOWER, pre_norm=True, act_layer="quick_gelu").eval()
    report = streamvit.load_into(in_timm, source, target="timm", **options)
    assert "Set act_layer='quick_gelu'." in " ".join(report.notes)
    assert ("logit_scale" in report.dropped) == whole
    assert_close(in_timm(IMAGES) @ clip.visual.proj, expected)

    in_mmseg = new_mmseg(TOWER, pre_norm=True, patch_bias=False, act_cfg={"type": "QuickGELU"})
    streamvit.load_into(frozen(in_mmseg), source, target="mmseg", **options)
    assert_close(CLASS_TOKEN["mmseg"](in_mmseg, IMAGES) @ clip.visual.proj, expected)

    only = {"only": "visual.*"} if whole else {}
    streamvit.convert(source, "hf/", target="hf", **options, **only)
    in_transformers = pretrained(transformers.CLIPVisionModelWithProjection, "hf")
    assert_close(in_transformers(IMAGES).image_embeds, expected)


def test_a_timm_tower_in_open_clip():
    before = randomised(new_timm(TOWER, pre_norm=True))
    tower = new_clip(quick_gelu=False).visual.eval()
    tower.proj = None
    streamvit.load_into(tower, saved(before), target="open-clip")
    assert_close(tower(IMAGES), before(IMAGES))


@pytest.mark.parametrize("image", [(8, 8), (28, 20)])
def test_resizing_is_open_clips_own(image):
    state = randomised(new_clip()).state_dict()
    after = new_clip(image=image)
    streamvit.load_into(after, state, target="open-clip", image_size=image)
    resize_pos_embed(state, after)
    assert_close(after.visual.positional_embedding.data, state["visual.positional_embedding"])

"""Small checkpoints with distinct values, written by the real libraries."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamvit
from bench.samples import Llava, Stack, jax_vit_shapes, llava_shapes, timm_vit_shapes
from streamvit.jobs.convert import convert
from streamvit.options import parse_options

TINY_LLAVA = Llava(Stack(2, 16, 24, 2), Stack(3, 8, 32, 2), vocabulary=40, image=8, patch=4)

# What each layout puts in place of layout A's prefixes.
_A = (
    "language_model.model.",
    "language_model.lm_head.",
    "vision_tower.vision_model.",
    "multi_modal_projector.linear_1.",
    "multi_modal_projector.linear_2.",
)
_B = ("model.language_model.", "lm_head.", *(f"model.{prefix}" for prefix in _A[2:]))
LAYOUTS = {
    "A": _A,
    "B": _B,
    "C": (*_B[:2], "model.vision_tower.", *_B[3:]),
    "D": (*_A[:2], "vision_tower.", *_A[3:]),
    "original": (
        "model.",
        "lm_head.",
        "model.vision_tower.vision_tower.vision_model.",
        "model.mm_projector.0.",
        "model.mm_projector.2.",
    ),
}


def filled(shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def llava(dtype="float32"):
    return filled(llava_shapes(TINY_LLAVA), dtype)


def jax_vit(depth=2):
    return filled(jax_vit_shapes(Stack(depth, 12, 20, 3), image=8, patch=4, classes=5))


def timm_vit(depth=2, **extra):
    """A grid of 4x4, width 12, and 3 heads. `extra` has shapes, with __ for a dot."""
    shapes = timm_vit_shapes(Stack(depth, 12, 24, 3), image=16, patch=4, classes=5)
    return filled(shapes | {name.replace("__", "."): shape for name, shape in extra.items()})


def mae_pretraining():
    decoder = timm_vit_shapes(Stack(1, 8, 16, 2), image=16, patch=4)
    shapes = {f"decoder_{name}": decoder[name] for name in without(decoder, "patch", "cls", "head")}
    shapes |= {"mask_token": (1, 1, 8), "decoder_embed.weight": (8, 12), "decoder_embed.bias": (8,)}
    shapes |= {"decoder_pred.weight": (48, 8), "decoder_pred.bias": (48,)}
    return without(timm_vit(**shapes), "head.")


def clip(depth=2):
    """In OpenAI's names."""
    shapes = {
        "visual.conv1.weight": (12, 3, 4, 4),
        "visual.class_embedding": (12,),
        "visual.positional_embedding": (17, 12),
        "visual.proj": (12, 7),
        "token_embedding.weight": (30, 6),
        "positional_embedding": (9, 6),
        "text_projection": (6, 7),
        "logit_scale": (),
    }
    with_bias = {"visual.ln_pre.": (12,), "visual.ln_post.": (12,), "ln_final.": (6,)}
    for tower, width, count in [("visual.", 12, depth), ("", 6, 1)]:
        for block in (f"{tower}transformer.resblocks.{index}." for index in range(count)):
            with_bias |= {
                f"{block}ln_1.": (width,),
                f"{block}attn.in_proj_": (3 * width, width),
                f"{block}attn.out_proj.": (width, width),
                f"{block}ln_2.": (width,),
                f"{block}mlp.c_fc.": (4 * width, width),
                f"{block}mlp.c_proj.": (width, 4 * width),
            }
    for name, shape in with_bias.items():
        shapes |= {f"{name}weight": shape, f"{name}bias": shape[:1]}
    return filled(shapes)


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def within(prefix, weights):
    return {name[len(prefix) :]: each for name, each in weights.items() if name.startswith(prefix)}


def in_layout(weights, layout, given_in="A"):
    return {
        new + name.removeprefix(old): value
        for name, value in weights.items()
        for old, new in zip(LAYOUTS[given_in], LAYOUTS[layout], strict=True)
        if name.startswith(old)
    }


def without(weights, *fragments):
    return {name: value for name, value in weights.items() if not any(f in name for f in fragments)}


def save(weights, path="in.safetensors"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path)
    return Path(path)


def save_shards(weights, folder="in", config=None):
    """Three shards, with V in the first, K in the second and Q in the third."""
    placed = {}
    for position, name in enumerate(weights):
        fixed = [number for number, letter in enumerate("vkq") if f"{letter}_proj" in name]
        placed[name] = f"model-{[*fixed, position % 3][0] + 1:05}-of-00003.safetensors"
    for file in set(placed.values()):
        save({name: weights[name] for name in weights if placed[name] == file}, f"{folder}/{file}")
    index = {"metadata": {}, "weight_map": placed}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    if config is not None:
        Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)


def read(source, **options):
    return {tensor.name: tensor.numpy() for tensor in streamvit.stream(source, **options)}


def assert_same(found, expected):
    """The same names, shapes, dtypes and bits."""
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        assert (name, found[name].shape, found[name].dtype) == (name, value.shape, value.dtype)
        assert found[name].tobytes() == value.tobytes(), name


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(source, output="out.safetensors", **options):
    """The message of a conversion that must be refused, and must change nothing."""
    before = snapshot()
    with pytest.raises(streamvit.Error) as caught:
        streamvit.convert(source, output, **options)
    assert snapshot() == before
    return str(caught.value)


def interrupt(source, output="out.pth", after=400_000, **keywords):
    """The work folder of a conversion that has broken off after so many bytes."""

    def on_progress(progress):
        if progress.done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        convert(source, output, parse_options(keywords), on_progress)
    assert "The same command goes on" in caught.value.__notes__[0]
    return next(Path().glob(".streamvit*"))

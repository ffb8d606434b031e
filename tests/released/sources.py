"""The checkpoints that the stored files are about. Their bytes depend on no library's version."""

import json
from math import prod
from pathlib import Path

import numpy as np

import streamvit
from bench import samples
from tests.support.checkpoints import save, within

STACK = samples.Stack(1, 64, 512, 2)


def write_sources():
    shapes = samples.jax_vit_shapes(STACK, image=8, patch=4, classes=5)
    # Small whole numbers, so that no sum depends on its order.
    weights = {
        name: ((np.arange(prod(shape)) + number) % 61).astype("f4").reshape(shape)
        for number, (name, shape) in enumerate(shapes.items())
    }
    save(weights, "jax.safetensors")
    streamvit.convert("jax.safetensors", "timm.pth", target="timm", drop="pre_logits/*")


def write_model_folder():
    write_sources()
    shapes = samples.llava_shapes(samples.Llava(STACK, STACK, vocabulary=8, image=8, patch=4))
    words = within("language_model.", shapes)
    save({name: np.ones(shape, "f4") for name, shape in words.items()}, "model/model.safetensors")
    sizes = {"hidden_size": 64, "intermediate_size": 512, "vocab_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 50.0}
    Path("model/config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    for name in ("tokenizer.json", "tekken.json", "LICENSE"):
        Path("model", name).write_text("{}")

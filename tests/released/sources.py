"""The checkpoints that the stored files are about. Their bytes depend on no library's version."""

from math import prod

import numpy as np

import streamvit
from bench import samples
from tests.support.checkpoints import save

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

"""Adapters that peft and mlx-lm themselves make and save."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import streamvit
from tests.support import llama_cpp, mlx
from tests.support.models import frozen
from tests.support.transformers import WORDS, loaded_as_it_says

GGUF = pytest.param("gguf", marks=pytest.mark.conda)


def adapted(model, folder="adapter", seed=1, save=None, **settings):
    """The unmerged model, as if it had been trained."""
    import peft  # Its import takes seconds.

    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]} | settings
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn(parameter.shape, generator=generator) * 0.2
        wrapped.save_pretrained(folder, **save or {})
    return frozen(wrapped)


def adapted_in_mlx(base, kind="lora", blocks=2, keys=None, folder="adapters"):
    """Save an adapter as mlx-lm's trainer does, and give the model that its loader makes of it."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.lora import CONFIG_DEFAULTS
    from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters

    settings = {"rank": 3, "dropout": 0.0, "scale": 1.5} | ({"keys": keys} if keys else {})
    model = mlx.loaded(base)
    model.freeze()
    if kind == "full":
        settings = None
        for block in model.layers[-blocks:]:
            block.unfreeze()
    else:
        linear_to_lora_layers(model, blocks, settings, use_dora=kind == "dora")
    mx.random.seed(1)
    trained = tree_flatten(model.trainable_parameters())
    Path(folder).mkdir()
    mx.save_safetensors(
        f"{folder}/adapters.safetensors",
        {name: each + mx.random.normal(each.shape) * 0.1 for name, each in trained},
    )
    config = {"fine_tune_type": kind, "num_layers": blocks, "lora_parameters": settings}
    Path(folder, "adapter_config.json").write_text(json.dumps(CONFIG_DEFAULTS | config))
    tuned = load_adapters(mlx.loaded(base), folder)
    return lambda ids: torch.from_numpy(np.array(tuned(mx.array(ids.numpy())).astype(mx.float32)))


def logits_by_way_of(target, source, **options):
    """Convert, and run the output in its real consumer."""
    if target == "gguf":
        streamvit.convert(source, "out.gguf", **options)
        return llama_cpp.logits("out.gguf", WORDS)
    streamvit.convert(source, "out/", target=target, **options)
    return mlx.logits("out", WORDS) if target == "mlx" else loaded_as_it_says()(WORDS).logits

"""Adapters that peft itself makes and saves."""

import warnings

import torch

from tests.support.models import frozen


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

"""Small model folders and adapters, with whatever files a test puts beside their weights."""

import json
from pathlib import Path

from tests.support.checkpoints import filled, save

WEIGHTS = filled({"layer.weight": (4, 4), "other.weight": (300,)})


def put(folder, files):
    """Each content is a text, or else is written as JSON."""
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


def model_folder(folder="base", files=None, **config):
    save(WEIGHTS, f"{folder}/model.safetensors")
    return put(folder, {"config.json": {"model_type": "mine", **config}, **(files or {})})


def adapter_folder(folder="adapter", files=None, times=1):
    """For the one matrix of `model_folder`. `times` gives it other values."""
    factors = filled({"lora_A": (2, 4), "lora_B": (4, 2)})
    weights = {f"base_model.model.layer.{name}.weight": times * factors[name] for name in factors}
    save(weights, f"{folder}/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    return put(folder, {"adapter_config.json": config, **(files or {})})

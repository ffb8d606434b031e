"""Layers with the names, dtypes and shapes in which each quantizer and adapter stores them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints import llava
from tests.support.transformers import edit_config, folder_of, new_language_model

FLOAT8 = ml_dtypes.float8_e4m3fn


def _layouts(rows, columns):
    groups = {"qzeros": ("i4", 1, rows // 8), "scales": ("f2", 1, rows)}
    four_bit = {
        "weight.absmax": ("f4", rows * columns // 64),
        "weight.quant_map": ("f4", 16),
        "weight.quant_state.bitsandbytes__nf4": ("u1", 80),
    }
    return {
        "GPTQ": {"qweight": ("i4", columns // 8, rows), "g_idx": ("i4", columns), **groups},
        "AWQ": {"qweight": ("i4", columns, rows // 8), **groups},
        "bitsandbytes 4-bit": {"weight": ("u1", rows * columns // 2, 1), **four_bit},
        # For FSDP, the same bytes are stored as floats.
        "bitsandbytes 4-bit, sharded": {"weight": ("f2", rows * columns // 4, 1), **four_bit},
        "bitsandbytes 8-bit": {
            "weight": ("i1", rows, columns),
            "SCB": ("f4", rows),
            "weight_format": ("u1",),
        },
        "compressed-tensors": {
            "weight_packed": ("i4", rows, columns // 8),
            "weight_scale": ("f2", rows, 1),
            "weight_shape": ("i8", 2),
        },
        "scaled integers": {"weight": ("i1", rows, columns), "weight_scale": ("f2", rows, 1)},
        "scaled integers, MLX": {"weight": ("u4", rows, columns // 8), "scales": ("f2", rows, 1)},
        "scaled float8": {"weight": (FLOAT8, rows, columns), "weight_scale": ("f4",)},
        "scaled float8, in blocks": {
            "weight": (FLOAT8, rows, columns),
            "weight_scale_inv": ("f4", 1, 1),
        },
    }


METHODS = list(_layouts(8, 8))
ADAPTERS = {
    "peft": ("base_model.model.{}.lora_A.weight", "base_model.model.{}.lora_B.weight"),
    "peft in memory": ("{}.lora_A.default.weight", "{}.lora_B.default.weight"),
    "loralib": ("{}.lora_A", "{}.lora_B"),
    "kohya": ("{}.lora_down.weight", "{}.lora_up.weight"),
    "diffusers": ("{}.lora.down.weight", "{}.lora.up.weight"),
}


def _projections():
    return {
        name.removesuffix(".weight"): value.shape
        for name, value in llava().items()
        if name.startswith("language_model.") and name.endswith("_proj.weight")
    }


def quantized_llava(method):
    """As these are published: the language model's projections, and not the tower."""
    weights = llava("float16")
    random = np.random.default_rng(1)
    for layer, shape in _projections().items():
        del weights[f"{layer}.weight"]
        for part, (dtype, *sizes) in _layouts(*shape)[method].items():
            weights[f"{layer}.{part}"] = np.array(random.uniform(1, 100, sizes)).astype(dtype)
    return weights


def lora(style):
    random = np.random.default_rng(2)
    return {
        name.format(layer): random.normal(size=shape).astype("float32")
        for layer, (rows, columns) in _projections().items()
        for name, shape in zip(ADAPTERS[style], [(2, columns), (rows, 2)], strict=True)
    }


def packed(codes, bits, axis, word="i4"):
    """Densely along an axis, from the lowest bits up."""
    flags = (np.moveaxis(codes, axis, -1)[..., None] >> np.arange(bits) & 1).astype("u1")
    flags = flags.reshape(len(flags), -1)
    flags = np.pad(flags, [(0, 0), (0, -flags.shape[1] % (8 * np.dtype(word).itemsize))])
    words = np.packbits(flags, -1, "little").copy().view(word)
    return np.moveaxis(words, -1, axis).copy()


def quantized_folder(parts, folder="in", **settings):
    """One layer, and a config with these settings."""
    Path(folder).mkdir(exist_ok=True)
    tensors = {f"layer.{name}": torch.as_tensor(each) for name, each in parts.items()}
    save_file(tensors, Path(folder, "model.safetensors"))
    config = {"model_type": "custom"} | ({"quantization_config": settings} if settings else {})
    Path(folder, "config.json").write_text(json.dumps(config))


def in_four_bits(plain, folder, **settings):
    """As bitsandbytes quantizes it and transformers saves it."""
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    model.save_pretrained(folder)
    return model


def with_leftover_settings(**stated):
    model = new_language_model()
    stated = stated or transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict()
    edit_config(folder_of(model), lambda config: config | {"quantization_config": stated})
    return model

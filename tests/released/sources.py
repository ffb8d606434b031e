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
    save(_counting(shapes, "f4"), "jax.safetensors")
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


def write_language_model():
    """A tied Llama in llama/, and adapters with and without a head of their own."""
    layer = "model.layers.0."
    shapes = {"model.embed_tokens.weight": (8, 64), "model.norm.weight": (64,)}
    shapes |= {f"{layer}{each}_layernorm.weight": (64,) for each in ("input", "post_attention")}
    shapes |= {f"{layer}self_attn.{each}_proj.weight": (32, 64) for each in "qkv"}
    shapes |= {f"{layer}mlp.{each}_proj.weight": (32, 64) for each in ("gate", "up")}
    shapes |= {f"{layer}{each}_proj.weight": (64, 32) for each in ("self_attn.o", "mlp.down")}
    save(_counting(shapes, "f2"), "llama/model.safetensors")
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 8, "head_dim": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 50.0}
    config = {"model_type": "llama", "tie_word_embeddings": True, "eos_token_id": 2, **sizes}
    Path("llama/config.json").write_text(json.dumps(config))

    tokens = ["a", "b", "<end>", "c", "ab", "abc", "Ġ", "Ġa"]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    model = {"type": "BPE", "merges": ["a b", "ab c", "Ġ a"]}
    model["vocab"] = {token: number for number, token in enumerate(tokens)}
    added = [{"id": 2, "content": "<end>", "special": True}]
    tokenizer = {"added_tokens": added, "pre_tokenizer": byte_level, "model": model}
    Path("llama/tokenizer.json").write_text(json.dumps(tokenizer))
    chat = {"eos_token": "<end>", "chat_template": "{{ messages[0].content }}<end>"}
    Path("llama/tokenizer_config.json").write_text(json.dumps(chat))

    query = f"base_model.model.{layer}self_attn.q_proj"
    factors = {f"{query}.lora_A.weight": (2, 64), f"{query}.lora_B.weight": (32, 2)}
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    head = {"base_model.model.lm_head.weight": (8, 64)}
    for name, own, saved in [("adapter", {}, None), ("head", head, ["lm_head"])]:
        save(_counting(factors | own, "f2"), f"{name}/adapter_model.safetensors")
        text = json.dumps(settings | {"modules_to_save": saved})
        Path(name, "adapter_config.json").write_text(text)


def write_experts():
    shapes = {"layers.0.norm.weight": (4,), "layers.0.router.weight": (2, 4)}
    shapes |= {f"layers.0.experts.{number}.w{n}.weight": (4, 4) for number in "01" for n in "123"}
    save(_counting(shapes, "f4"), "experts.safetensors")


def _counting(shapes, dtype):
    """Small whole numbers, so that no sum depends on its order."""
    return {
        name: ((np.arange(prod(shape)) + number) % 61).astype(dtype).reshape(shape)
        for number, (name, shape) in enumerate(shapes.items())
    }

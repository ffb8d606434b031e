"""Write checkpoints with real names and shapes and random values, in little memory.

    python -m bench.samples llava-1gb scratch/llava-hf

Nothing here uses streamvit, so a sample cannot share a mistake with it.
"""

import argparse
import json
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from bench.jobs import adapter_of
from bench.tokenizer import GEMMA_TOKENS, write_tokenizer

Shapes = dict[str, tuple[int, ...]]

_POOL = 1 << 22
# The peers need these stated.
_AS_TRANSFORMERS_SAVES = {
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Stack:
    depth: int
    width: int
    mlp_width: int
    heads: int


@dataclass(frozen=True)
class Llava:
    language: Stack
    vision: Stack
    vocabulary: int = 32064
    image: int = 336
    patch: int = 14


LLAVA_7B = Llava(Stack(32, 4096, 11008, 32), Stack(24, 1024, 4096, 16))
LLAVA_1GB = Llava(Stack(22, 1024, 2816, 16), Stack(12, 1024, 4096, 16))
LLAVA_TENTH = Llava(Stack(32, 1152, 3456, 16), Stack(24, 512, 2048, 16))
LLAMA_7B = Stack(32, 4096, 11008, 32)
LLAMA_700M = Stack(32, 1280, 3328, 10)
LLAMA_1B = Stack(22, 2048, 5632, 32)
LLAMA_TENTH = Stack(22, 512, 1792, 8)
VIT_H = Stack(32, 1280, 5120, 16)
VIT_TENTH = Stack(32, 400, 1600, 16)


def llava_shapes(model: Llava) -> Shapes:
    """LLaVA-1.5 as transformers 4.46 names it."""
    width, mlp_width = model.vision.width, model.vision.mlp_width
    tower = "vision_tower.vision_model"
    tokens = 1 + (model.image // model.patch) ** 2
    shapes: Shapes = {
        f"{tower}.embeddings.class_embedding": (width,),
        f"{tower}.embeddings.patch_embedding.weight": (width, 3, model.patch, model.patch),
        f"{tower}.embeddings.position_embedding.weight": (tokens, width),
    }
    with_bias: Shapes = {f"{tower}.pre_layrnorm": (width,), f"{tower}.post_layernorm": (width,)}
    for index in range(model.vision.depth):
        block = f"{tower}.encoder.layers.{index}"
        for name in ("q", "k", "v", "out"):
            with_bias[f"{block}.self_attn.{name}_proj"] = (width, width)
        with_bias[f"{block}.layer_norm1"] = with_bias[f"{block}.layer_norm2"] = (width,)
        with_bias[f"{block}.mlp.fc1"] = (mlp_width, width)
        with_bias[f"{block}.mlp.fc2"] = (width, mlp_width)

    width, mlp_width = model.language.width, model.language.mlp_width
    with_bias["multi_modal_projector.linear_1"] = (width, model.vision.width)
    with_bias["multi_modal_projector.linear_2"] = (width, width)
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    language = llama_shapes(model.language, model.vocabulary)
    return shapes | {f"language_model.{name}": shape for name, shape in language.items()}


def llama_shapes(stack: Stack, vocabulary: int) -> Shapes:
    width, mlp_width = stack.width, stack.mlp_width
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, width)}
    for index in range(stack.depth):
        block = f"model.layers.{index}"
        for name in "qkvo":
            shapes[f"{block}.self_attn.{name}_proj.weight"] = (width, width)
        shapes[f"{block}.mlp.gate_proj.weight"] = (mlp_width, width)
        shapes[f"{block}.mlp.up_proj.weight"] = (mlp_width, width)
        shapes[f"{block}.mlp.down_proj.weight"] = (width, mlp_width)
        shapes[f"{block}.input_layernorm.weight"] = (width,)
        shapes[f"{block}.post_attention_layernorm.weight"] = (width,)
    return shapes | {"model.norm.weight": (width,), "lm_head.weight": (vocabulary, width)}


def jax_vit_shapes(stack: Stack, image: int = 224, patch: int = 14, classes: int = 1000) -> Shapes:
    """A ViT as vision_transformer's released files name it."""
    width, heads = stack.width, (stack.heads, stack.width // stack.heads)
    shapes: Shapes = {
        "cls": (1, 1, width),
        "embedding/kernel": (patch, patch, 3, width),
        "embedding/bias": (width,),
        "Transformer/posembed_input/pos_embedding": (1, 1 + (image // patch) ** 2, width),
        "pre_logits/kernel": (width, width),
        "pre_logits/bias": (width,),
        "head/kernel": (width, classes),
        "head/bias": (classes,),
    }
    norms = ["Transformer/encoder_norm"]
    for index in range(stack.depth):
        block = f"Transformer/encoderblock_{index}"
        attention = f"{block}/MultiHeadDotProductAttention_1"
        norms += [f"{block}/LayerNorm_0", f"{block}/LayerNorm_2"]
        for name in ("query", "key", "value"):
            shapes[f"{attention}/{name}/kernel"] = (width, *heads)
            shapes[f"{attention}/{name}/bias"] = heads
        shapes[f"{attention}/out/kernel"] = (*heads, width)
        shapes[f"{attention}/out/bias"] = (width,)
        shapes[f"{block}/MlpBlock_3/Dense_0/kernel"] = (width, stack.mlp_width)
        shapes[f"{block}/MlpBlock_3/Dense_0/bias"] = (stack.mlp_width,)
        shapes[f"{block}/MlpBlock_3/Dense_1/kernel"] = (stack.mlp_width, width)
        shapes[f"{block}/MlpBlock_3/Dense_1/bias"] = (width,)
    shapes |= {f"{norm}/{name}": (width,) for norm in norms for name in ("scale", "bias")}
    return dict(sorted(shapes.items()))


def timm_vit_shapes(stack: Stack, image: int = 224, patch: int = 14, classes: int = 1000) -> Shapes:
    width = stack.width
    shapes: Shapes = {
        "cls_token": (1, 1, width),
        "pos_embed": (1, 1 + (image // patch) ** 2, width),
    }
    with_bias: Shapes = {"patch_embed.proj": (width, 3, patch, patch)}
    for index in range(stack.depth):
        with_bias |= {
            f"blocks.{index}.norm1": (width,),
            f"blocks.{index}.attn.qkv": (3 * width, width),
            f"blocks.{index}.attn.proj": (width, width),
            f"blocks.{index}.norm2": (width,),
            f"blocks.{index}.mlp.fc1": (stack.mlp_width, width),
            f"blocks.{index}.mlp.fc2": (width, stack.mlp_width),
        }
    for name, shape in (with_bias | {"norm": (width,), "head": (classes, width)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


@cache
def _pool(dtype: str) -> np.ndarray:
    values = np.random.default_rng(0).normal(0, 0.02, 2 * _POOL)
    if dtype == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    return values.astype({"F16": "<f2", "F32": "<f4"}[dtype])


def _values(count: int, dtype: str, random: np.random.Generator) -> Iterator[memoryview]:
    """Random stretches of one pool: drawing every value would take longer than the disk."""
    for start in range(0, count, _POOL):
        offset = int(random.integers(_POOL))
        yield _pool(dtype)[offset : offset + min(_POOL, count - start)].data


def write_llava(
    folder: Path,
    model: Llava,
    shard_size: int = 5 * 10**9,
    dtype: str = "F16",
    is_hollow: bool = False,
) -> None:
    config = {
        "model_type": "llava",
        "text_config": _config("llama", model.language) | {"vocab_size": model.vocabulary},
        "vision_config": _config("clip_vision_model", model.vision)
        | {"image_size": model.image, "patch_size": model.patch},
    }
    _write_folder(folder, llava_shapes(model), config, shard_size, dtype, is_hollow)


def _write_folder(
    folder: Path, shapes: Shapes, config: dict, shard_size: int, dtype: str, is_hollow: bool = False
) -> None:
    """Shards of 16-bit safetensors, their index and a config. Hollow ones take no space."""
    shards: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if shards[-1] and 2 * sum(map(prod, [*shards[-1].values(), shape])) > shard_size:
            shards.append({})
        shards[-1][name] = shape

    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(1)
    placed = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(
            folder / file_name, dict(sorted(shard.items())), dtype, None if is_hollow else random
        )
        placed |= dict.fromkeys(shard, file_name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    index = {"metadata": {}, "weight_map": placed}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_adapter(folder: Path, shapes: Shapes, rank: int = 16) -> None:
    """A LoRA on every linear layer of the blocks, under the names that it has in memory."""
    layers = {
        name.removesuffix(".weight")
        .replace("language_model.model.", "model.language_model.")
        .replace("vision_tower.vision_model.", "model.vision_tower."): shape
        for name, shape in shapes.items()
        if ".layers." in name and len(shape) == 2
    }
    factors: Shapes = {}
    for name, (outputs, inputs) in layers.items():
        factors[f"base_model.model.{name}.lora_A.weight"] = (rank, inputs)
        factors[f"base_model.model.{name}.lora_B.weight"] = (outputs, rank)
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(4)
    _write_safetensors(folder / "adapter_model.safetensors", factors, "F32", random)
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_llava_and_adapter(folder: Path, model: Llava) -> None:
    write_llava(folder, model, dtype="BF16")
    write_adapter(adapter_of(folder), llava_shapes(model))


def write_llama_and_adapter(folder: Path, stack: Stack, vocabulary: int = 32000) -> None:
    shapes = llama_shapes(stack, vocabulary)
    config = _config("llama", stack) | {"vocab_size": vocabulary}
    _write_folder(folder, shapes, config | _AS_TRANSFORMERS_SAVES, 5 * 10**9, "BF16")
    write_adapter(adapter_of(folder), shapes)


def write_tuned_llama(folder: Path, stack: Stack, vocabulary: int = 32000) -> None:
    write_llama_and_adapter(folder, stack, vocabulary)
    write_tokenizer(folder, vocabulary)


def write_experts(folder: Path, depth: int) -> None:
    """Tensors of 4 KiB, as many as a large mixture of experts has: 1,500 to a block."""
    names = (
        f"model.layers.{block}.mlp.experts.{expert}.{matrix}_proj.weight"
        for block in range(depth)
        for expert in range(500)
        for matrix in ("gate", "up", "down")
    )
    _write_folder(folder, dict.fromkeys(names, (32, 64)), {}, 563 * 4096, "F16")


def _config(model_type: str, stack: Stack) -> dict[str, object]:
    return {
        "model_type": model_type,
        "num_hidden_layers": stack.depth,
        "hidden_size": stack.width,
        "intermediate_size": stack.mlp_width,
        "num_attention_heads": stack.heads,
    }


def _write_safetensors(
    path: Path, shapes: Shapes, dtype: str, random: np.random.Generator | None
) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + _pool(dtype).itemsize * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)
        for shape in shapes.values() if random else ():
            file.writelines(_values(prod(shape), dtype, random))


def write_npz(path: Path, shapes: Shapes) -> None:
    """float32 and uncompressed, as `numpy.savez` would write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(2)
    with zipfile.ZipFile(path, "w") as archive:
        for name, shape in shapes.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                member.writelines(_values(prod(shape), "F32", random))


def write_torch(path: Path, shapes: Shapes, is_transposed: bool = False) -> None:
    """float32, saved by torch, and so held in memory whole."""
    import torch

    random, state = np.random.default_rng(3), {}
    for name, shape in shapes.items():
        values = torch.from_numpy(np.concatenate(list(_values(prod(shape), "F32", random))))
        state[name] = values.view(shape[::-1]).T if is_transposed else values.view(shape)
    torch.save(state, path)


def write_zero(folder: Path, stack: Stack, vocabulary: int = 32000, ranks: int = 8) -> None:
    """A Llama as ZeRO 3 saves it, less Adam's moments: only a copy would read those."""
    import torch

    shapes, random = llama_shapes(stack, vocabulary), np.random.default_rng(5)
    step = folder / "global_step5000"
    step.mkdir(parents=True, exist_ok=True)
    (folder / "latest").write_text(step.name)
    config = _config("llama", stack) | {"vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps(config))
    model = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes},
        "param_shapes": [{name: torch.Size(shape) for name, shape in shapes.items()}],
        "buffer_names": [],
        "shared_params": {},
    }
    count = sum(-(-prod(shape) // ranks) for shape in shapes.values())
    for rank in range(ranks):
        vector = torch.from_numpy(np.concatenate(list(_values(count, "F32", random))))
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [vector]}
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, step / f"{name}_model_states.pt")
        torch.save({"optimizer_state_dict": state}, step / f"bf16_{name}_optim_states.pt")


SAMPLES = {
    "llava-1gb": lambda path: write_llava(path, LLAVA_1GB, shard_size=400 * 10**6),
    "llava-hollow": lambda path: write_llava(path, LLAVA_7B, is_hollow=True),
    "llava-full": lambda path: write_llava(path, LLAVA_7B),
    "llava-tenth": lambda path: write_llava(path, LLAVA_TENTH, 5 * 10**8),
    "llava-bf16-full": lambda path: write_llava(path, LLAVA_7B, dtype="BF16"),
    "llava-bf16-tenth": lambda path: write_llava(path, LLAVA_TENTH, 5 * 10**8, "BF16"),
    "lora-full": lambda path: write_llava_and_adapter(path, LLAVA_7B),
    "lora-tenth": lambda path: write_llava_and_adapter(path, LLAVA_TENTH),
    "zero-full": lambda path: write_zero(path, LLAMA_1B),
    "zero-tenth": lambda path: write_zero(path, LLAMA_TENTH),
    "q8_0-full": lambda path: write_tuned_llama(path, LLAMA_7B),
    "q8_0-tenth": lambda path: write_tuned_llama(path, LLAMA_700M),
    "q4_k_m-full": lambda path: write_tuned_llama(path, LLAMA_7B, GEMMA_TOKENS),
    "q4_k_m-tenth": lambda path: write_tuned_llama(path, LLAMA_700M),
    "mlx-full": lambda path: write_tuned_llama(path, LLAMA_7B),
    "mlx-tenth": lambda path: write_tuned_llama(path, LLAMA_700M),
    "many-full": lambda path: write_experts(path, 60),
    "many-tenth": lambda path: write_experts(path, 6),
    "vit-timm-full": lambda path: write_torch(path, timm_vit_shapes(VIT_H)),
    "vit-timm-tenth": lambda path: write_torch(path, timm_vit_shapes(VIT_TENTH)),
    "vit-jax-full": lambda path: write_npz(path, jax_vit_shapes(VIT_H)),
    "vit-jax-tenth": lambda path: write_npz(path, jax_vit_shapes(VIT_TENTH)),
    "matrix-full": lambda path: write_torch(path, {"w": (32768, 32768)}, is_transposed=True),
    "matrix-tenth": lambda path: write_torch(path, {"w": (10362, 10362)}, is_transposed=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a sample checkpoint with random values.")
    parser.add_argument("sample", choices=SAMPLES)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    print(f"Writing {arguments.sample} with random values to {arguments.path}")
    SAMPLES[arguments.sample](arguments.path)

"""The jobs of the benchmark."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    title: str
    source: str
    gigabytes: float  # Of the source, at full size.
    output: str
    options: str
    peers: tuple[str, ...]


def adapter_of(source: Path) -> Path:
    return source.with_name("adapter")


# `make bench` installs llama.cpp there, and unpacks the source of its converter.
LLAMA_CPP, LLAMA_CPP_SOURCE = Path(".llama"), Path(".llama/source/vendor/llama.cpp")
_USUAL = ("load-everything", "mmap")

JOBS = {
    "llava": Job(
        "LLaVA-7B to MindSpore",
        "llava",
        14.1,
        "out.ckpt",
        "--target mindspore",
        (*_USUAL, "safetensors_to_ckpt"),
    ),
    "llava-bf16": Job(
        "the same, bfloat16 to float16",
        "llava",
        14.1,
        "out.ckpt",
        "--target mindspore --dtype float16",
        _USUAL,
    ),
    "lora": Job(
        "LLaVA-7B with a rank-16 adapter", "llava", 14.1, "out", "--lora {adapter}", ("peft",)
    ),
    "zero": Job("a Llama from 8 ranks of ZeRO 3", "zero", 5.0, "out", "", ("zero_to_fp32.py",)),
    "q8_0": Job(
        "a bfloat16 Llama-7B to Q8_0", "llama", 13.5, "out.gguf", "--quantize q8_0", ("llama.cpp",)
    ),
    "q4_k_m": Job(
        "Llama-7B and a rank-16 adapter to Q4_K_M",
        "llama",
        17.3,
        "out.gguf",
        f"--lora {{adapter}} --quantize q4_k_m --ggml {LLAMA_CPP}",
        ("llama.cpp",),
    ),
    "mlx": Job(
        "Llama-7B to MLX's q4", "llama", 13.5, "out", "--target mlx --quantize q4", ("mlx-lm",)
    ),
    "vit-timm": Job(
        "ViT-H/14, timm to AITemplate",
        "vit.pth",
        2.5,
        "out.pth",
        "--target aitemplate --heads 16",
        _USUAL,
    ),
    # NumPy cannot map the members of an .npz.
    "vit-jax": Job(
        "ViT-H/14, JAX to mmseg", "vit.npz", 2.5, "out.pth", "--target mmseg", _USUAL[:1]
    ),
    "many": Job(
        "90,000 small tensors in 160 shards, to one file",
        "experts",
        0.4,
        "out.safetensors",
        "",
        ("safetensors",),
    ),
    "matrix": Job(
        "one matrix, transposed and cast", "matrix.pth", 4.3, "out.pth", "--dtype float16", _USUAL
    ),
}

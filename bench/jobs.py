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
    "matrix": Job(
        "one matrix, transposed and cast", "matrix.pth", 4.3, "out.pth", "--dtype float16", _USUAL
    ),
}

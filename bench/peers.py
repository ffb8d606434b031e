"""What people would use instead. Each runs as a process of its own:

    python -m bench.peers PEER JOB SOURCE FOLDER

They do a job's work on the data (fusing, casts, transposes), and are spared its renaming.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from bench.jobs import LLAMA_CPP, LLAMA_CPP_SOURCE, adapter_of


def transform(job: str, state: dict) -> dict:
    import torch

    if job.startswith("llava"):
        for name in [name for name in state if "vision_tower" in name and "q_proj" in name]:
            parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            state[name] = torch.cat(parts)
    if job == "vit-jax":
        for name in [name for name in state if name.endswith("kernel")]:
            kernel = state[name]
            if kernel.ndim == 3:
                kernel = kernel.flatten(0, 1) if "/out/" in name else kernel.flatten(1)
            state[name] = (
                kernel.permute(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
            ).contiguous()
        for name in [name for name in state if "/query/" in name]:
            parts = [state.pop(name.replace("query", each)) for each in ("query", "key", "value")]
            state[name] = torch.cat(parts)
        return state
    for name in state:  # One by one, which frees each source tensor as soon as can be.
        state[name] = state[name].half().contiguous()
    return state


def _load(source: Path, *, mmap: bool) -> dict:
    import numpy as np
    import torch
    from safetensors.torch import load_file

    if source.is_dir():
        shards = sorted(source.glob("*.safetensors"))
        return {name: each for shard in shards for name, each in load_file(shard).items()}
    if source.suffix == ".npz":
        return {name: torch.from_numpy(each) for name, each in np.load(source).items()}
    return torch.load(source, mmap=mmap)


def load_everything(job: str, source: Path, folder: Path) -> None:
    import torch

    state = transform(job, _load(source, mmap=False))
    if job.startswith("llava"):
        import mindspore

        names = list(state)
        entries = [{"name": n, "data": mindspore.Tensor(state.pop(n).numpy())} for n in names]
        mindspore.save_checkpoint(entries, str(folder / "out.ckpt"))
    else:
        torch.save(state, folder / "out.pth")


def mapped(job: str, source: Path, folder: Path) -> None:
    """torch cannot write a .ckpt, so LLaVA goes to safetensors, which MindSpore also loads."""
    import torch
    from safetensors.torch import save_file

    state = transform(job, _load(source, mmap=True))
    if job.startswith("llava"):
        save_file(state, folder / "out.safetensors")
    else:
        torch.save(state, folder / "out.pth")


def mindspore_converter(job: str, source: Path, folder: Path) -> None:
    """It neither fuses nor casts."""
    import mindspore

    for shard in sorted(source.glob("*.safetensors")):
        mindspore.safetensors_to_ckpt(str(shard), str(folder))


def safetensors_library(job: str, source: Path, folder: Path) -> None:
    """Through NumPy, which starts much sooner than torch."""
    from safetensors.numpy import load_file, save_file

    shards = sorted(source.glob("*.safetensors"))
    state = {name: each for shard in shards for name, each in load_file(shard).items()}
    save_file(state, folder / "out.safetensors")


def peft_merge(job: str, source: Path, folder: Path) -> None:
    import peft
    import transformers

    name = "LlavaForConditionalGeneration" if job == "lora" else "LlamaForCausalLM"
    base = getattr(transformers, name).from_pretrained(source, dtype="auto")
    merged = peft.PeftModel.from_pretrained(base, adapter_of(source)).merge_and_unload()
    merged.save_pretrained(folder)


def zero_to_fp32(job: str, source: Path, folder: Path) -> None:
    """The script that DeepSpeed copies into each checkpoint."""
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(str(source), str(folder), safe_serialization=True)


def llama_cpp(job: str, source: Path, folder: Path) -> None:
    """Its converter writes Q8_0 itself. For more, it takes peft before and llama-quantize after."""
    script = [sys.executable, LLAMA_CPP_SOURCE / "convert_hf_to_gguf.py"]
    whole, kind = folder / "whole.gguf", "q8_0" if job == "q8_0" else "bf16"
    if job != "q8_0":
        merged = folder / "merged"
        subprocess.run([*sys.orig_argv[:3], "peft", job, source, merged], check=True)
        for path in source.glob("tokenizer*"):
            shutil.copy(path, merged)
        source = merged
    subprocess.run([*script, source, "--outfile", whole, "--outtype", kind], check=True)
    if job != "q8_0":
        shutil.rmtree(source)
        quantize = LLAMA_CPP / "bin/llama-quantize"
        subprocess.run([quantize, whole, folder / "out.gguf", job], check=True)


def mlx_lm(job: str, source: Path, folder: Path) -> None:
    import mlx_lm

    mlx_lm.convert(str(source), str(folder / "out"), quantize=True, q_bits=4)


PEERS = {
    "load-everything": load_everything,
    "mmap": mapped,
    "safetensors_to_ckpt": mindspore_converter,
    "safetensors": safetensors_library,
    "peft": peft_merge,
    "zero_to_fp32.py": zero_to_fp32,
    "llama.cpp": llama_cpp,
    "mlx-lm": mlx_lm,
}

if __name__ == "__main__":
    peer, job, source, folder = sys.argv[1:]
    PEERS[peer](job, Path(source), Path(folder))

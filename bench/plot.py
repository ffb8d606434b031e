"""Draw peak memory against checkpoint size, from the results of `python -m bench`.

python -m bench.plot [RESULTS [PICTURE]]
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as pyplot

_STYLES = {
    "load-everything": ("a script that loads everything", "#c0392b", "s"),
    "mmap": ("safetensors.torch or torch.load(mmap=True)", "#d68910", "^"),
    "safetensors": ("safetensors.numpy", "#d68910", "v"),
    "safetensors_to_ckpt": ("MindSpore's safetensors_to_ckpt", "#7d3c98", "D"),
    "peft": ("peft", "#1e8449", "P"),
    "zero_to_fp32.py": ("zero_to_fp32.py", "#6e2c00", "X"),
    "llama.cpp": ("llama.cpp's tools", "#2c3e50", "*"),
    "mlx-lm": ("mlx-lm", "#d252a0", "p"),
    "streamvit": ("streamvit", "#1f6fb2", "o"),
}


def peaks(results: dict) -> dict[str, list[tuple[float, float | None]]]:
    """For each program, the source's gigabytes and the peak in MiB. None is out of memory."""
    found = defaultdict(list)
    for result in results.values():
        for program, costs in result["costs"].items() if result["place"] == "cached" else ():
            peak = max((peak / 2**20 for _, peak in costs), default=None)
            found[program].append((result["bytes"] / 1e9, peak))
    return found


def draw(results: dict, picture: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "streamvit"})
    figure, axes = pyplot.subplots(figsize=(7.5, 4.6), layout="constrained")
    measured = peaks(results)
    for program, (label, colour, marker) in _STYLES.items():
        if points := [point for point in measured[program] if point[1]]:
            axes.scatter(*zip(*points, strict=True), label=label, color=colour, marker=marker)
        for size in {round(size, 1) for size, peak in measured[program] if peak is None}:
            axes.annotate("out of memory \N{UPWARDS ARROW}", (size, 4e4), color=colour, ha="right")
    axes.set(xscale="log", yscale="log", ylim=(30, 6e4), xlabel="checkpoint", ylabel="peak memory")
    axes.set_xticks([0.25, 1, 4, 16], ["0.25 GB", "1 GB", "4 GB", "16 GB"])
    axes.set_yticks([100, 1024, 10240], ["100 MiB", "1 GiB", "10 GiB"])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw peak memory against checkpoint size.")
    parser.add_argument("results", nargs="?", type=Path, default=Path("scratch/bench.json"))
    parser.add_argument("picture", nargs="?", type=Path, default=Path("scratch/memory.svg"))
    arguments = parser.parse_args()
    draw(json.loads(arguments.results.read_text()), arguments.picture)
    print(f"Drew {arguments.picture}")

"""Measure whole streamvit processes on many tiny tensors, and print a Markdown table.

    python -m bench.scaling [--folder DIR] [--tensors N] [JOB ...]

Each job runs on a very deep ViT of N tensors, and on one of a tenth as many. Linux only. The
distributed checkpoint is saved by torch.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorstore
from safetensors.numpy import save_file

import streamvit
from bench.samples import Stack, timm_vit_shapes

_TENSORS_IN_A_BLOCK = 12
_PLAIN = "safetensors"
_FILES = {"torch": "pth", "mindspore": "ckpt", "npz": "npz", "flax": "msgpack", "pickle": "pkl"}

# Each form of a checkpoint, with its name and the options that write it.
_FORMS: dict[str, tuple[str, dict[str, str]]] = {
    _PLAIN: ("vit.safetensors", {}),
    **{form: (f"vit.{suffix}", {}) for form, suffix in _FILES.items()},
    "shards": ("shards", {"max_shard_size": "32KB"}),
    "orbax": ("orbax", {"format": "orbax"}),
}


@dataclass(frozen=True)
class Job:
    source: str = _PLAIN
    output: str = _PLAIN
    target: str | None = None

    @property
    def options(self) -> dict[str, str]:
        return _FORMS[self.output][1] | ({"target": self.target} if self.target else {})


JOBS = {
    _PLAIN: Job(),
    **{f"to-{form}": Job(output=form) for form in _FORMS if form != _PLAIN},
    **{f"from-{form}": Job(source=form) for form in [*_FORMS, "ocdbt", "dcp"] if form != _PLAIN},
    "target-hf": Job(target="hf"),
}


def deep_vit(count: int) -> dict[str, np.ndarray]:
    """About `count` tensors, in timm's names."""
    stack = Stack(count // _TENSORS_IN_A_BLOCK, 2, 4, 1)
    shapes = timm_vit_shapes(stack, image=4, patch=2, classes=2)
    return {name: np.ones(shape, "f4") for name, shape in shapes.items()}


def prepare(job: Job, count: int, folder: Path) -> tuple[Path, Path]:
    """The job's source, which is saved unless the folder has it, and its output."""
    shutil.rmtree(folder / "outputs", ignore_errors=True)
    (folder / "outputs").mkdir(parents=True)
    return _source(job.source, count, folder), folder / "outputs" / _FORMS[job.output][0]


def _source(form: str, count: int, folder: Path) -> Path:
    name, options = _FORMS.get(form, (form, {}))
    path = folder / name
    if path.exists():
        return path
    if form == _PLAIN:
        save_file(deep_vit(count), path)
    elif form == "dcp":
        _save_distributed(deep_vit(count), path)
    elif form == "ocdbt":
        _pack_in_ocdbt(_source("orbax", count, folder), path)
    else:
        streamvit.convert(_source(_PLAIN, count, folder), path, **options)
    return path


def _save_distributed(weights: dict[str, np.ndarray], path: Path) -> None:
    import torch.distributed.checkpoint

    state = {name: torch.from_numpy(values) for name, values in weights.items()}
    torch.distributed.checkpoint.save(state, checkpoint_id=path, no_dist=True)


def _pack_in_ocdbt(plain: Path, path: Path) -> None:
    """Orbax itself would take very long over so many arrays."""
    base = {"driver": "file", "path": f"{path.absolute()}/"}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
    with tensorstore.Transaction(atomic=True) as transaction:
        for file in plain.glob("*/*"):
            store.with_transaction(transaction)[str(file.relative_to(plain))] = file.read_bytes()
    shutil.copy(plain / "_METADATA", path)


@dataclass(frozen=True)
class Cost:
    tensors: int
    seconds: float  # Of CPU time, the kernel's included.
    peak: int


def cost(job: Job, count: int, folder: Path) -> Cost:
    command = [sys.executable, "-m", "streamvit", "run", *prepare(job, count, folder)]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in job.options.items()]
    before = _children_seconds()
    printed = subprocess.run([*command, "--json", "--quiet"], check=True, stdout=subprocess.PIPE)
    report = json.loads(printed.stdout)
    return Cost(report["tensors_read"], _children_seconds() - before, report["peak_memory"])


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def bytes_per_tensor(few: Cost, many: Cost) -> float:
    return (many.peak - few.peak) / (many.tensors - few.tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure streamvit on many tensors.")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--folder", type=Path, default=Path("scratch"))
    parser.add_argument("--tensors", type=int, default=100_000)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")

    counts = (arguments.tensors // 10, arguments.tensors)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(f"| job | {counts[0]:,} tensors | {counts[1]:,} tensors | ratio | peak | per tensor |")
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name in arguments.jobs or JOBS:
            few, many = (cost(JOBS[name], count, Path(folder, str(count))) for count in counts)
            cells = [
                name,
                f"{few.seconds:.1f} s",
                f"{many.seconds:.1f} s",
                f"{many.seconds / few.seconds:.1f}x",
                f"{many.peak / 2**20:.0f} MiB",
                f"{bytes_per_tensor(few, many) / 1024:.1f} KiB",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

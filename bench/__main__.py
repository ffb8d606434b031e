"""Time whole streamvit processes against `cp -r` and sync, and print a Markdown table.

    python -m bench [--folder DIR] [--rounds N] [JOB ...]

Linux only. The largest job needs 29 GB free in the folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.samples import SAMPLES


@dataclass(frozen=True)
class Job:
    title: str
    output: str
    target: str


JOBS = {
    "llava-7b": Job("LLaVA-1.5-7B to MindSpore", "out.ckpt", "mindspore"),
    "vit-h": Job("ViT-H/14, JAX to mmseg", "out.pth", "mmseg"),
}


def set_cache(source: Path, cached: bool) -> None:
    """Leave all of the source in the page cache, or none of it, and nothing waiting for disk."""
    os.sync()
    buffer = bytearray(1 << 23)
    for path in sorted(source.iterdir()) if source.is_dir() else [source]:
        with path.open("rb", buffering=0) as file:
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cached and file.readinto(buffer):
                pass


def timed(
    command: list[str | Path], source: Path, outputs: Path, cached: bool
) -> tuple[float, str]:
    """The seconds that a command and a sync take, and what it printed."""
    outputs.mkdir()
    set_cache(source, cached)
    started = time.perf_counter()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    os.sync()
    seconds = time.perf_counter() - started
    shutil.rmtree(outputs)
    return seconds, printed


def measure(job: Job, source: Path, cached: bool, rounds: int) -> str:
    outputs = source.with_name("outputs")
    copy = ["cp", "-r", "--reflink=never", source, outputs]
    convert = [sys.executable, "-m", "streamvit", "run", source, outputs / job.output]
    convert += ["--target", job.target, "--json", "--quiet"]
    copying, converting, reports = [], [], []
    for _ in range(rounds):
        copying.append(timed(copy, source, outputs, cached)[0])
        seconds, printed = timed(convert, source, outputs, cached)
        converting.append(seconds)
        reports.append(json.loads(printed))

    ratios = [ours / theirs for ours, theirs in zip(converting, copying, strict=True)]
    cells = [
        f"{job.title} ({reports[0]['tensors_read']} tensors, "
        f"{reports[0]['bytes_written'] / 1e9:.1f} GB)",
        "cached" if cached else "cold",
        f"{median(converting):.1f} s",
        f"{median(copying):.1f} s",
        f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{max(report['peak_memory'] for report in reports) / 2**20:.0f} MiB",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time streamvit against cp and sync.")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--folder", type=Path, default=Path("scratch"), help="on the disk to test")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| job | source | streamvit | `cp -r` and sync | ratio (range) | peak memory |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in arguments.jobs or JOBS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            source = Path(folder, name)
            SAMPLES[name](source)
            for cached in (True, False):
                print(measure(JOBS[name], source, cached, arguments.rounds), flush=True)


main()

"""Time whole streamvit processes beside a fast copy and the peers, and print Markdown tables.

    python -m bench [--folder DIR] [--rounds N] [--sizes ...] [--places ...] [JOB ...]

Linux only. The largest job needs 29 GB free in the folder. The results gather there, in
bench.json, so a part can be run again; `python -m bench.plot` draws them.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench import processes
from bench.jobs import JOBS, adapter_of
from bench.peers import PEERS

SIZES = {"tenth": 0.1, "full": 1.0}
PLACES = ["cached", "cold", "tmpfs"]
_TMPFS = Path("/dev/shm")


def commands(name: str, source: Path, outputs: Path, arguments: argparse.Namespace) -> dict:
    job = JOBS[name]
    options = [each.format(adapter=adapter_of(source)) for each in job.options.split()]
    ours = [arguments.command, "run", source, outputs / job.output, *options]
    found = {"copy": [sys.executable, "-m", "bench.copy", source, outputs], "streamvit": ours}
    if arguments.has_gpu:
        found["--device cuda"] = [sys.executable, "-m", "streamvit", *ours[1:], "--device", "cuda"]
    for peer in job.peers:
        found[peer] = [sys.executable, "-m", "bench.peers", peer, name, source, outputs]
    return found


def measure(name: str, source: Path, place: str, arguments: argparse.Namespace) -> dict:
    """Each program's seconds and peaks. One that runs out of memory has none."""
    outputs = source.with_name("outputs")
    costs: dict[str, list[tuple[float, int]]] = {}
    for round in range(arguments.rounds):
        for program, command in commands(name, source, outputs, arguments).items():
            if program not in PEERS or round < arguments.peer_rounds:
                processes.set_cache(source, cached=place != "cold")
                cost = processes.run(command, outputs)
                costs.setdefault(program, []).extend([(cost.seconds, cost.peak)] if cost else [])
    size = sum(path.stat().st_size for path in processes.files_of(source))
    return {"job": name, "place": place, "bytes": size, "costs": costs}


def measure_all(name: str, size: str, arguments: argparse.Namespace) -> Iterator[dict]:
    # In memory there must be room for the source, the output, and a peer's copy of both.
    needed = 4e9 * JOBS[name].gigabytes * SIZES[size]
    fits = needed < min(processes.memory("MemTotal"), 2 * shutil.disk_usage(_TMPFS).free)
    for home, places in [(arguments.folder, ["cached", "cold"]), (_TMPFS, ["tmpfs"] * fits)]:
        if places := [place for place in places if place in arguments.places]:
            with tempfile.TemporaryDirectory(dir=home) as folder:
                source = Path(folder, JOBS[name].source)
                sample = [sys.executable, "-m", "bench.samples", f"{name}-{size}", source]
                subprocess.run(sample, check=True, stdout=subprocess.DEVNULL)
                yield from (measure(name, source, place, arguments) for place in places)


def row(result: dict, programs: list[str]) -> str:
    copying = [seconds for seconds, _ in result["costs"]["copy"]]

    def cell(program: str) -> str:
        if not (costs := result["costs"].get(program)):
            return "" if costs is None else "out of memory"
        # Each against the copy of its own round.
        ratios = [seconds / copy for (seconds, _), copy in zip(costs, copying, strict=False)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        return f"{median(ratios):.2f}x{spread}, {max(peak for _, peak in costs) / 2**20:,.0f} MiB"

    cells = [
        result["job"],
        f"{result['bytes'] / 1e9:.2f}",
        result["place"],
        f"{median(copying):.1f} s",
    ]
    return f"| {' | '.join([*cells, *map(cell, programs)])} |"


def start_up(arguments: argparse.Namespace) -> Iterator[str]:
    def seconds(command: list) -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        sample = [sys.executable, "-m", "bench.samples", "llava-hollow", folder]
        subprocess.run(sample, check=True, stdout=subprocess.DEVNULL)
        timed = {
            "python -c 'import numpy'": [sys.executable, "-c", "import numpy"],
            "streamvit --help": [arguments.command, "--help"],
            "streamvit inspect llava-7b/": [arguments.command, "inspect", folder],
        }
        rounds = [[seconds(command) for command in timed.values()] for _ in range(11)]
    medians = [median(column) for column in zip(*rounds, strict=True)]
    yield "| command | time | ratio |\n|---|---|---|"
    for title, each in zip(timed, medians, strict=True):
        yield f"| `{title}` | {each:.2f} s | {each / medians[0]:.1f}x |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time streamvit beside a copy and its peers.")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--folder", type=Path, default=Path("scratch"), help="on the disk to test")
    parser.add_argument("--command", default=Path(sys.executable).with_name("streamvit"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, default=1, help="the first so many have peers")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--places", nargs="+", choices=PLACES, default=PLACES)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    arguments.has_gpu = subprocess.run([sys.executable, "-c", probe]).returncode == 0
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(*start_up(arguments), "", sep="\n")

    saved = arguments.folder / "bench.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    programs = ["streamvit", *["--device cuda"] * arguments.has_gpu, *PEERS]
    print(f"| job | GB | source | copy | {' | '.join(programs)} |")
    print("|---" * (4 + len(programs)) + "|", flush=True)
    for name in arguments.jobs or JOBS:
        for size in arguments.sizes:
            for result in measure_all(name, size, arguments):
                print(row(result, programs), flush=True)
                results[f"{name} {size} {result['place']}"] = result
                saved.write_text(json.dumps(results))


main()

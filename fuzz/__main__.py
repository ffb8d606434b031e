"""Fuzz each parser for some minutes of CPU time, and print a Markdown table.

    python -m fuzz [--folder DIR] [--minutes N] [--jobs N] [TARGET ...]

The folder keeps each target's corpus, findings and tally, so a second run goes on from the first.
Every input is written there too, so a folder in memory is much the fastest. Linux only.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.targets import TARGETS

_MOST_CRASHES = 20


def tally(folder: Path) -> tuple[int, float]:
    """Add up the executions and CPU seconds so far."""
    path = folder / "tally"
    rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return sum(int(count) for count, _ in rows), sum(float(seconds) for _, seconds in rows)


def fuzz(folder: Path, seconds: float) -> bool:
    """Fuzz one target. A crash or too much memory ends a worker, and another takes over."""
    with (folder / "log").open("a") as log:
        for _ in range(_MOST_CRASHES):
            if (left := seconds - tally(folder)[1]) <= 0:
                return True
            command = [sys.executable, "-m", "fuzz.worker", folder.name, str(folder), str(left)]
            subprocess.run(command, stdout=log, stderr=log)
    print(f"The workers keep failing: see {log.name}.", file=sys.stderr)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description="Fuzz streamvit's parsers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--folder", type=Path, default=Path("scratch/fuzz"))
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time for each target")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"unknown targets: {', '.join(sorted(unknown))}")

    folders = [arguments.folder.absolute() / target for target in arguments.targets or TARGETS]
    if not all((folder / "corpus").exists() for folder in folders):
        # In a process of its own, as it imports the frameworks.
        subprocess.run([sys.executable, "-m", "fuzz.seeds", arguments.folder], check=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        finished = list(pool.map(lambda folder: fuzz(folder, 60 * arguments.minutes), folders))

    print("| target | executions | CPU minutes | findings |\n|---|---|---|---|")
    findings = []
    for folder in folders:
        executions, seconds = tally(folder)
        found = [path for path in sorted(folder.glob("findings/*")) if not path.suffix]
        print(f"| {folder.name} | {executions:,} | {seconds / 60:.1f} | {len(found)} |")
        findings += found
    for path in findings:
        print(path)
    return 0 if all(finished) and not findings else 1


sys.exit(main())

"""One output over a cluster: each worker makes whole files of the plan, with a journal for each."""

from collections.abc import Callable
from functools import partial

from streamvit.engine import cluster
from streamvit.engine.journal import Journal, Share, marks_between
from streamvit.engine.loop import OnProgress, Progress
from streamvit.engine.plan import check_unchanged, stamp_sources, tensors_of

# Makes the files of a journal here, and returns the bytes that an earlier run had written.
Make = Callable[[Journal, OnProgress], int]


def make_on_cluster(address: str, journal: Journal, make: Make, on_progress: OnProgress) -> int:
    """Have each file made by a worker, and return the bytes resumed. `make` is pickled."""
    plan, start = journal.plan, journal.begin()
    marks = marks_between(plan)
    # A worker verifies only its own file's sources, so one whose checksums are due is made again.
    first = max(mark.file for mark in marks[: start.file + 1] if mark.checksums <= start.checksums)
    sizes = [sum(tensor.nbytes for tensor in tensors_of([file])) for file in plan]
    done = [size * (number < first) for number, size in enumerate(sizes)]
    resumed = done.copy()

    def advance(number: int, progress: Progress) -> None:
        done[number], resumed[number] = progress.done, progress.resumed
        on_progress(Progress(sum(done), sum(sizes), progress.tensor, sum(resumed)))

    numbers = range(first, len(plan))
    if numbers:
        with cluster.connected(address) as run:
            works = {
                number: partial(_make_share, journal.share(number), make) for number in numbers
            }
            for number, result in run(works, advance):
                if isinstance(result, Exception):
                    raise result
                advance(number, Progress(sizes[number], sizes[number], plan[number].name, result))
    for number in numbers:
        journal.gather(number, marks[number + 1])
    return sum(resumed)


def _make_share(share: Share, make: Make, on_progress: OnProgress) -> int:
    with share() as journal:
        stamps = stamp_sources(journal.plan)
        resumed = make(journal, on_progress)
        check_unchanged(stamps)  # Only the process that has read from a server knows its doubts.
        journal.record(journal.last_mark)
    return resumed

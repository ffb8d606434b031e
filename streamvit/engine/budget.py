"""Choose the threads and the slab size, which between them fix the memory of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from streamvit.engine import system
from streamvit.engine.plan import PlannedFile
from streamvit.errors import Error
from streamvit.lazy.encoded import Encoded
from streamvit.sizes import KIB, MIB, show_size

_FEWEST_DEFAULT_THREADS = 2
_MOST_DEFAULT_THREADS = 4  # More do not make a disk faster.
_DEFAULT_MEMORY = 44 * MIB  # For all threads together.
_SMALLEST_SLAB = 256 * KIB
_EFFICIENT_SLAB = 1 * MIB  # Below this, fewer threads with larger slabs are faster.
_LARGEST_SLAB = 8 * MIB
_PER_THREAD = 2 * MIB  # Its stack, and the temporaries of a cast.
# For all that comes after planning: code that runs for the first time, the display, the check
# of a finished header and the report.
_RESERVE = 4 * MIB
_RESERVE_PER_TENSOR = 1 * KIB


@dataclass(frozen=True)
class Budget:
    """Each thread has one slab, and as much again for scratch."""

    threads: int
    slab: int


@dataclass(frozen=True)
class MemoryUse:
    resident: int
    peak: int

    @classmethod
    def now(cls) -> Self:
        return cls(system.resident_memory(), system.peak_memory())


def choose_budget(
    ceiling: int | None, threads: int | None, plan: Sequence[PlannedFile], earlier: MemoryUse
) -> Budget:
    """`earlier` is from before the source was opened. This run does not answer for that peak."""
    now = MemoryUse.now()
    placements = [placement for file in plan for placement in file.placements]
    # One stream is decoded at a time, so the costliest sets the floor.
    encodings = (each for placement in placements for each in placement.encodings())
    costliest = max(encodings, key=lambda each: each.memory, default=None)
    decoding = costliest.memory if costliest else 0

    # What opening the source took, such as tensorstore's import, comes out of the default.
    per_thread = 2 * _EFFICIENT_SLAB + _PER_THREAD
    memory = _DEFAULT_MEMORY - decoding - max(now.resident - earlier.resident, 0)
    memory = max(memory, (threads or _FEWEST_DEFAULT_THREADS) * per_thread)
    if ceiling is not None:
        taken = now.resident + decoding + _RESERVE + len(placements) * _RESERVE_PER_TENSOR
        lowest = taken + 2 * _SMALLEST_SLAB + _PER_THREAD
        lowest = max(lowest, now.peak if now.peak > earlier.peak else 0)
        if ceiling < lowest:
            raise _ceiling_error(ceiling, lowest, costliest)
        memory = min(memory, ceiling - taken)

    threads = threads or min(system.processors(), _MOST_DEFAULT_THREADS)
    threads = max(1, min(threads, memory // per_thread))
    slab = min(_LARGEST_SLAB, (memory // threads - _PER_THREAD) // 2)
    return Budget(threads, slab - slab % (64 * KIB))


def _ceiling_error(ceiling: int, lowest: int, costliest: Encoded | None) -> Error:
    cause = ""
    if costliest and costliest.memory > _RESERVE:
        cause = f": the codec of {costliest.name!r} alone takes {show_size(costliest.memory)}"
    # Rounded well up, since the interpreter's own memory varies from run to run.
    return Error(
        f"This conversion cannot stay within {show_size(ceiling)}{cause}. "
        f"The lowest ceiling that works is --max-memory {lowest // MIB + 2}MiB."
    )

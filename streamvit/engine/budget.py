"""Choose the threads and the slab size, which between them fix the memory of a run."""

from dataclasses import dataclass

from streamvit.engine import system
from streamvit.errors import Error
from streamvit.sizes import KIB, MIB, show_size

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


def choose_budget(
    ceiling: int | None, threads: int | None, tensor_count: int, earlier_peak: int
) -> Budget:
    """`earlier_peak` is the process's peak before planning, which this run does not answer for."""
    threads = threads or min(system.processors(), _MOST_DEFAULT_THREADS)
    per_thread = 2 * _EFFICIENT_SLAB + _PER_THREAD
    memory = max(_DEFAULT_MEMORY, threads * per_thread)
    if ceiling is not None:
        taken = system.resident_memory() + _RESERVE + tensor_count * _RESERVE_PER_TENSOR
        peak = system.peak_memory()
        lowest = max(taken + 2 * _SMALLEST_SLAB + _PER_THREAD, peak if peak > earlier_peak else 0)
        if ceiling < lowest:
            # Rounded well up, since the interpreter's own memory varies from run to run.
            raise Error(
                f"This conversion cannot stay within {show_size(ceiling)}. "
                f"The lowest ceiling that works is --max-memory {lowest // MIB + 2}MiB."
            )
        memory = min(memory, ceiling - taken)
        threads = max(1, min(threads, memory // per_thread))
    slab = min(_LARGEST_SLAB, (memory // threads - _PER_THREAD) // 2)
    return Budget(threads, slab - slab % (64 * KIB))

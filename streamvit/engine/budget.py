"""Choose the threads and the slab size, which between them fix the memory of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from streamvit.errors import Error
from streamvit.io import system
from streamvit.io.compression import Encoded, encodings_of
from streamvit.io.files import are_remote
from streamvit.sizes import KIB, MIB, show_size
from streamvit.tensor import Tensor
from streamvit.tensor.computed import PIECE_MEMORY, is_computed

_FEWEST_DEFAULT_THREADS = 2
_MOST_DEFAULT_THREADS = 4  # More do not make a disk faster.
_DEFAULT_MEMORY = 40 * MIB  # For all threads together.
_MOST_UNWRITTEN = 64 * MIB
_SMALLEST_SLAB = 256 * KIB
_EFFICIENT_SLAB = 1 * MIB  # Below this, fewer threads with larger slabs are faster.
_LARGEST_SLAB = 5 * MIB
_PER_THREAD = 2 * MIB  # Its stack, and the temporaries of a cast.
# For all that comes after planning: code that runs for the first time, the display, the check
# of a finished header and the report.
_RESERVE = 4 * MIB
_RESERVE_PER_TENSOR = 256
_CONNECTIONS = 16 * MIB  # The buffers of their sockets, and of TLS.


@dataclass(frozen=True)
class Budget:
    """The threads and the slab size. A thread also has a slab of scratch, and half one mapped."""

    threads: int
    slab: int
    peak: int  # Of the whole process, as predicted.
    unwritten: int  # The output that may wait for the disk, which counts against a container.


@dataclass(frozen=True)
class MemoryUse:
    resident: int
    peak: int

    @classmethod
    def now(cls) -> Self:
        return cls(system.resident_memory(), system.peak_memory())


def choose_budget(
    ceiling: int | None,
    threads: int | None,
    earlier: MemoryUse,
    *sides: Sequence[Tensor],
    pinned: bool = False,
    uploads: bool = False,
    is_admitted: bool = False,
) -> Budget:
    """Choose the threads and the slab size that fit under the ceiling.

    `earlier` is from before the source was opened. This run does not answer for that peak.

    Each of the `sides` is read through a decoder of its own. A job that `is_admitted` has passed
    this ceiling before, and its reserve is partly spent, so it is not refused.
    """
    now = MemoryUse.now()
    # A decoder has one stream open at a time, so the costliest sets the floor.
    costliest = list(filter(None, map(_costliest_encoding, sides)))
    decoding = sum(each.memory for each in costliest)
    taken = now.resident + decoding + _RESERVE + sum(map(len, sides)) * _RESERVE_PER_TENSOR
    reached = now.peak if now.peak > earlier.peak else 0

    # Threads that wait for a server need no processor.
    if uploads or any(are_remote(tensor.array.storages()) for side in sides for tensor in side):
        threads = threads or _MOST_DEFAULT_THREADS
        taken += _CONNECTIONS

    # What opening the source took, such as tensorstore's import, comes out of the default.
    has_kernels = any(is_computed(tensor.array) for side in sides for tensor in side)
    fixed = _PER_THREAD + PIECE_MEMORY * has_kernels
    per_thread = _slab_memory(_EFFICIENT_SLAB) + fixed
    memory = _DEFAULT_MEMORY - decoding - max(now.resident - earlier.resident, 0)
    memory = max(memory, (threads or _FEWEST_DEFAULT_THREADS) * per_thread)
    least, unwritten = _slab_memory(_SMALLEST_SLAB) + fixed, _MOST_UNWRITTEN
    if limit := system.container_memory():
        unwritten = min(unwritten, limit // 8)
        memory = min(memory, max(limit - unwritten - taken, least))
    if ceiling is not None:
        lowest = max(taken + least, reached)
        if ceiling < lowest and not is_admitted:
            raise _ceiling_error(ceiling, lowest, costliest)
        memory = min(memory, max(ceiling - taken, least))

    allowed = system.container_processors() or _MOST_DEFAULT_THREADS
    threads = threads or min(system.processors(), allowed, _MOST_DEFAULT_THREADS)
    threads = max(1, min(threads, memory // per_thread))
    slab = min(_LARGEST_SLAB, (memory // threads - fixed) * 2 // 5)
    slab -= slab % (64 * KIB)
    if pinned:  # torch would round a GPU's buffers up to a power of two.
        slab = 1 << slab.bit_length() - 1
    # Pages that are never touched cost nothing, and a cast's source may be four times as wide.
    largest = max((tensor.nbytes for side in sides for tensor in side), default=0)
    touched = 7 * largest + 2 * slab * pinned  # Pinned pages are resident at once.
    working = threads * (min(_slab_memory(slab), touched) + fixed)
    return Budget(threads, slab, max(taken + working, now.peak), unwritten)


def _slab_memory(slab: int) -> int:
    return 2 * slab + slab // 2


def _costliest_encoding(tensors: Sequence[Tensor]) -> Encoded | None:
    storages = (each for tensor in tensors for each in tensor.array.storages())
    return max(encodings_of(storages), key=lambda each: each.memory, default=None)


def _ceiling_error(ceiling: int, lowest: int, encodings: Sequence[Encoded]) -> Error:
    costliest = max(encodings, key=lambda each: each.memory, default=None)
    cause = ""
    if costliest and costliest.memory > _RESERVE:
        cause = f": the codec of {costliest.name!r} alone takes {show_size(costliest.memory)}"
    # Rounded well up, since the interpreter's own memory varies from run to run.
    return Error(
        f"This conversion cannot stay within {show_size(ceiling)}{cause}. "
        f"The lowest ceiling that works is --max-memory {lowest // MIB + 2}MiB.",
        kind="memory",
    )

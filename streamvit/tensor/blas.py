"""Multiply matrices, so that a lack of address space is an error like any other.

OpenBLAS maps a buffer whenever more products run at once than ever before. If `ulimit -v` does not
allow that, it ends the process with status 1, which for `verify` would mean a difference.
"""

import threading
from functools import cache

import numpy as np

from streamvit.errors import Error
from streamvit.io import system
from streamvit.io.workspace import Buffer
from streamvit.sizes import GIB, MIB

_BUFFER = 128 * MIB  # NumPy's own builds take a quarter of that.
_PLENTY = 4 * GIB
_turn = threading.Lock()


def product(left: Buffer, right: Buffer) -> Buffer:
    """Compute left @ right. Where address space is scarce, products take turns at one buffer."""
    if not _is_scarce():
        return left @ right
    with _turn:
        _map_buffer()
        return left @ right


@cache
def _is_scarce() -> bool:
    free = system.free_address_space()
    return free is not None and free < _PLENTY


@cache
def _map_buffer() -> None:
    if (system.free_address_space() or 0) < _BUFFER:
        raise Error(
            "Out of memory: a product of matrices needs more address space. Raise `ulimit -v` to "
            "1 GiB, and bound the memory with --max-memory.",
            kind="memory",
        )
    square = np.ones((256, 256), np.float32)  # A smaller product may need no buffer.
    np.matmul(square, square)

"""Time the casts and the transpose beside torch's, and print a Markdown table.

    python -m bench.kernels

Each works on one slab of weights, again and again. streamvit's casts also check for overflow.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations

import numpy as np
import torch

from streamvit.tensor.dtypes import DType
from streamvit.tensor.kernels import cast, copy

_SHAPE = (1280, 1280)
_REPEATS = 200

Kernel = Callable[[], object]


def speed(kernels: list[Kernel]) -> float:
    """In billions of elements a second, with a thread for each kernel."""
    with ThreadPoolExecutor(len(kernels)) as pool:
        started = time.perf_counter()
        list(pool.map(lambda kernel: [kernel() for _ in range(_REPEATS)], kernels))
        return len(kernels) * _REPEATS * np.prod(_SHAPE) / (time.perf_counter() - started) / 1e9


def kernels(old: DType, new: DType) -> tuple[Kernel, Kernel]:
    """Ours and torch's, on the same memory. Between equal types, it is a transpose."""
    values = (0.02 * torch.randn(_SHAPE)).to(getattr(torch, old))
    result = torch.zeros(_SHAPE, dtype=getattr(torch, new))
    bits = values.view(torch.uint8).numpy().view(old.carrier)
    out = result.view(torch.uint8).numpy().view(new.carrier)
    if old is new:
        return partial(copy, bits, out.T), partial(result.copy_, values.T)
    return partial(cast, bits.ravel(), old, out.ravel(), new), partial(result.copy_, values)


def main() -> None:
    torch.set_num_threads(1)
    floats = (DType.FLOAT32, DType.BFLOAT16, DType.FLOAT16)
    print("| kernel | torch, 1 thread | streamvit, 1 thread | 2 threads |\n|---|---|---|---|")
    for old, new in [*permutations(floats, 2), *((each, each) for each in floats[::2])]:
        (ours, theirs), (second, _) = kernels(old, new), kernels(old, new)
        rounds = [(speed([theirs]), speed([ours]), speed([ours, second])) for _ in range(5)]
        baseline, one, two = np.median(rounds, axis=0)
        title = f"transpose {old}" if old is new else f"{old} to {new}"
        print(f"| {title} | {baseline:.1f} G/s | {one / baseline:.2f}x | {two / baseline:.2f}x |")


main()

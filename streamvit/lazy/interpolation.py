"""The weights of resampling along one axis, as torch's `interpolate` has them.

Positions are worked out in float32, as torch's are: its rounding shows in the fifth digit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil

from streamvit.deferred import Buffer, np

Kernel = Callable[[Buffer], Buffer]


@dataclass(frozen=True, slots=True, eq=False)
class Taps:
    """Element `n` of the result is the sum of `weights[n] * source[indices[n]]`."""

    indices: Buffer
    weights: Buffer


def unchanged(size: int) -> Taps:
    return Taps(np.arange(size)[:, None], np.ones((size, 1)))


def total(size: int) -> Taps:
    return Taps(np.arange(size)[None], np.ones((1, size)))


def nearest(old: int, new: int) -> list[int]:
    positions = np.arange(new, dtype=np.float32) * np.float32(old / new)
    return [min(int(position), old - 1) for position in positions]


def _triangle(distance: Buffer) -> Buffer:
    return np.asarray(np.maximum(1 - distance, 0))


def _cubic(slope: float, distance: Buffer) -> Buffer:
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _plain(kernel: Kernel, reach: int, old: int, new: int, *, aligned: bool = False) -> Taps:
    """Past an edge, the edge repeats."""
    steps = np.arange(new, dtype=np.float32)
    if aligned:
        centres = steps * np.float32((old - 1) / max(new - 1, 1))
    else:
        centres = (steps + 0.5) * np.float32(old / new) - 0.5
    indices = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    return Taps(indices.clip(0, old - 1), kernel(abs(indices - centres[:, None])))


def _antialiased(old: int, new: int) -> Taps:
    """As Pillow: another cubic, widened when shrinking, and cut off at the edges."""
    stretch = max(old / new, 1)
    reach = ceil(2 * stretch)
    centres = (np.arange(new, dtype=np.float32) + 0.5) * np.float32(old / new)
    indices = np.floor(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
    weights = _cubic(-0.5, abs(indices + 0.5 - centres[:, None]) / stretch)
    weights *= (indices >= 0) & (indices < old)
    return Taps(indices.clip(0, old - 1), weights / weights.sum(axis=1, keepdims=True))


METHODS: Mapping[str, Callable[[int, int], Taps]] = {
    "bicubic": partial(_plain, partial(_cubic, -0.75), 2),
    "bicubic-antialias": _antialiased,
    "bicubic-aligned": partial(_plain, partial(_cubic, -0.75), 2, aligned=True),
    "bilinear": partial(_plain, _triangle, 1),
    "bilinear-aligned": partial(_plain, _triangle, 1, aligned=True),
}
# The longest axis that is resampled, before or after. The weights of one are held in memory.
LONGEST_AXIS = 4096

"""Fit a video model's temporal and prompt embeddings to another number of frames."""

from collections.abc import Iterable, Iterator

from streamvit.dtypes import CASTABLE
from streamvit.errors import Error
from streamvit.lazy import computed, interpolation
from streamvit.lazy.arrays import Array, Joined
from streamvit.tensor import Tensor

INFLATIONS = ("bilinear", "nearest", "zeros")


def has_frames(tensor: Tensor) -> bool:
    return tensor.name.rpartition(".")[2] in ("temporal_embed", "prompt_embed")


def fit_frames(tensors: Iterable[Tensor], frames: int | None, inflation: str) -> Iterator[Tensor]:
    for tensor in tensors:
        yield _fit(tensor, frames, inflation) if frames and has_frames(tensor) else tensor


def _fit(tensor: Tensor, frames: int, inflation: str) -> Tensor:
    if not (
        len(tensor.shape) == 3
        and 0 < tensor.shape[1] <= interpolation.LONGEST_AXIS
        and tensor.dtype in CASTABLE
    ):
        raise Error(
            f"{tensor.name!r} is {tensor.dtype} {list(tensor.shape)}, where --frames expects "
            f"floats of [1, frames, width], with up to {interpolation.LONGEST_AXIS} frames. "
            "Leave it out."
        )
    before = tensor.shape[1]
    if before == frames:
        return tensor
    if before > frames:
        return tensor.altered(tensor[:, :frames].array, f"cut from {before} frames to {frames}")
    array = _inflate(tensor, frames, inflation)
    return tensor.altered(array, f"inflated from {before} frames to {frames}, by {inflation}")


def _inflate(tensor: Tensor, frames: int, inflation: str) -> Array:
    count, before, width = tensor.shape
    if inflation == "zeros":
        zeros = computed.filled(0, tensor.dtype, (count, frames - before, width))
        return Joined((tensor.array, zeros), axis=1)
    if inflation == "nearest":
        chosen = interpolation.nearest(before, frames)
        return Joined(tuple(tensor[:, frame : frame + 1].array for frame in chosen), axis=1)
    taps = interpolation.METHODS["bilinear"](before, frames)
    return computed.mixed(tensor.array, interpolation.unchanged(count), taps)

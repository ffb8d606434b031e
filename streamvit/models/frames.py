"""Fit a video model's temporal and prompt embeddings to another number of frames."""

from collections.abc import Container, Iterable, Iterator

from streamvit.errors import UsageError
from streamvit.models.model import Model
from streamvit.tensor import Tensor, in_memory, resampling
from streamvit.tensor.arrays import Array, Joined, wide_enough
from streamvit.tensor.dtypes import CASTABLE, DType

INFLATIONS = ("bilinear", "nearest", "zeros")

# TimeSformer's authors, and transformers after them, take the nearest frame both up and down.
_OF_THE_AUTHORS = ("time_embed", "time_embeddings")
_OF_LAVILA = ("temporal_embed", "prompt_embed")


def _has_frames(tensor: Tensor, names: Container[str] = _OF_LAVILA + _OF_THE_AUTHORS) -> bool:
    return tensor.name.rpartition(".")[2] in names


def resize(
    tensors: Iterable[Tensor], frames: int | None, inflation: str | None, dtype: DType | None
) -> Iterator[Tensor]:
    """Cut or inflate each embedding that has frames. A later stage will cast to `dtype`."""
    for tensor in tensors:
        yield _fit(tensor, frames, inflation, dtype) if frames and _has_frames(tensor) else tensor


def check_applied(
    tensors: Iterable[Tensor], frames: int | None, model: Model | None
) -> Iterator[Tensor]:
    """Refuse a number of frames that has no bearing on the output."""
    names = model.headers if model else ()
    is_met = not frames or any(name.endswith("time.positions") for name in names)
    for tensor in tensors:
        is_met = is_met or _has_frames(tensor)
        yield tensor
    if not is_met:
        raise UsageError(
            "--frames finds no temporal_embed, prompt_embed or time_embed to resize. To generate "
            "the temporal weights, add --target timesformer."
        )


def _fit(tensor: Tensor, frames: int, inflation: str | None, dtype: DType | None) -> Tensor:
    before = tensor.shape[1] if len(tensor.shape) == 3 else 0
    if not (0 < before <= resampling.LONGEST_AXIS and tensor.dtype in CASTABLE):
        raise UsageError(
            f"{tensor.name!r} is {tensor.dtype} {list(tensor.shape)}, where --frames expects "
            f"floats of [1, frames, width], with up to {resampling.LONGEST_AXIS} frames. "
            "Leave it out."
        )
    if before == frames:
        return tensor
    if inflation is None and _has_frames(tensor, _OF_THE_AUTHORS):
        array = _inflate(tensor, frames, "nearest", dtype)
        return tensor.altered(array, f"resized from {before} frames to {frames}, by nearest")
    inflation = inflation or "bilinear"
    if before > frames:
        return tensor.altered(tensor[:, :frames].array, f"cut from {before} frames to {frames}")
    array = _inflate(tensor, frames, inflation, dtype)
    return tensor.altered(array, f"inflated from {before} frames to {frames}, by {inflation}")


def _inflate(tensor: Tensor, frames: int, inflation: str, dtype: DType | None) -> Array:
    count, before, width = tensor.shape
    if inflation == "zeros":
        zeros = in_memory.filled(0, tensor.dtype, (count, frames - before, width))
        return Joined((tensor.array, zeros), axis=1)
    if inflation == "nearest":
        chosen = resampling.nearest_indices(before, frames)
        return Joined(tuple(tensor[:, frame : frame + 1].array for frame in chosen), axis=1)
    taps = resampling.METHODS["bilinear"](before, frames)
    return resampling.resampled(wide_enough(tensor.array, dtype), resampling.unchanged(count), taps)

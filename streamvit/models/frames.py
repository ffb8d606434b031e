"""Fit a video model's temporal and prompt embeddings to another number of frames."""

from collections.abc import Iterable, Iterator

from streamvit.errors import Error
from streamvit.models.model import Model
from streamvit.tensor import Tensor, computed
from streamvit.tensor.arrays import Array, Joined
from streamvit.tensor.dtypes import CASTABLE

INFLATIONS = ("bilinear", "nearest", "zeros")


def _has_frames(tensor: Tensor) -> bool:
    return tensor.name.rpartition(".")[2] in ("temporal_embed", "prompt_embed")


def resize(tensors: Iterable[Tensor], frames: int | None, inflation: str) -> Iterator[Tensor]:
    for tensor in tensors:
        yield _fit(tensor, frames, inflation) if frames and _has_frames(tensor) else tensor


def check_applied(
    tensors: Iterable[Tensor], frames: int | None, model: Model | None
) -> Iterator[Tensor]:
    """Refuse a number of frames that has no bearing on the output."""
    is_met = not frames or any(
        name.endswith("time.positions") for name in (model.headers if model else ())
    )
    for tensor in tensors:
        is_met = is_met or _has_frames(tensor)
        yield tensor
    if not is_met:
        raise Error(
            "--frames finds no temporal_embed or prompt_embed to resize. To generate the temporal "
            "weights, add --target timesformer."
        )


def _fit(tensor: Tensor, frames: int, inflation: str) -> Tensor:
    if not (
        len(tensor.shape) == 3
        and 0 < tensor.shape[1] <= computed.LONGEST_AXIS
        and tensor.dtype in CASTABLE
    ):
        raise Error(
            f"{tensor.name!r} is {tensor.dtype} {list(tensor.shape)}, where --frames expects "
            f"floats of [1, frames, width], with up to {computed.LONGEST_AXIS} frames. "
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
        chosen = computed.nearest_indices(before, frames)
        return Joined(tuple(tensor[:, frame : frame + 1].array for frame in chosen), axis=1)
    taps = computed.METHODS["bilinear"](before, frames)
    return computed.resampled(tensor.array, computed.unchanged(count), taps)

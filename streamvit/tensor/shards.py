"""What this process holds of a live torch tensor: all of it, or a DTensor's shard."""

import sys
from math import prod
from typing import Any

from streamvit.errors import UsageError
from streamvit.tensor import boxes
from streamvit.tensor.boxes import Box


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return type(tensor) is getattr(module, "DTensor", None)


def local_shard(tensor: Any) -> Any:
    """Return what this process holds of a tensor, in the tensor's own memory."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor


def local_box(name: str, tensor: Any) -> Box:
    """Work out where this process's shard lies in the whole. No rank asks another."""
    torch, local = sys.modules["torch"], local_shard(tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter):
        raise UsageError(
            f"Nothing was loaded: the model's {name!r} is a {type(local).__name__}, which may "
            "store its values in a way of its own. Load the plain model, and convert it afterwards."
        )
    if not is_distributed(tensor):
        return boxes.whole(tuple(tensor.shape))
    box = _shard_of(tensor)
    shape = None if box is None else boxes.shape_of(box)
    # An empty shard has no fixed shape.
    if box is None or (shape != tuple(local.shape) and (all(box) or local.numel())):
        raise UsageError(
            f"Nothing was loaded: the model's {name!r} is placed as {tensor.placements}, and this "
            "rank's part of it is not known. Redistribute it with Shard and Replicate."
        )
    return box


def _shard_of(tensor: Any) -> Box | None:
    mesh, placements = tensor.device_mesh, tensor.placements
    coordinates, box = mesh.get_coordinate(), list(boxes.whole(tuple(tensor.shape)))
    if coordinates is None:  # This rank is not of the mesh.
        return (range(0),) * len(box) or None
    cuts: list[tuple[int, int, int]] = []
    for level, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        kind, axis = type(placement).__name__, getattr(placement, "dim", 0)
        cut = axis, mesh.size(level), coordinates[level]
        later = prod(count for other, count, _ in cuts if other == axis)
        if kind == "Shard":
            cuts.insert(0, cut)
        elif kind == "_StridedShard" and placement.split_factor == later:
            cuts.append(cut)  # FSDP shards what tensor parallelism, later in the mesh, has left.
        else:
            return None
    for axis, count, index in cuts:
        size = -(-len(box[axis]) // count)  # As torch.chunk: the last are short, or empty.
        box[axis] = box[axis][index * size : (index + 1) * size]
    return tuple(indices or range(0) for indices in box)

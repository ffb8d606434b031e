"""torch's DTensor and ShardedTensor, as one rank pickles them: its pieces, and where they belong.

Their fields are private and change among versions, so only those that have stayed are relied on.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from streamvit.errors import Error
from streamvit.formats import Piece, Share
from streamvit.formats.common import headers
from streamvit.formats.common.pickles import Global, Instance, fields_of
from streamvit.io.files import File
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import DType

Local = Callable[[Any], Array]  # Makes the array of an ordinary tensor of the same pickle.


def is_divided(node: Instance) -> bool:
    match node.arguments:
        case [_, Global(kind), [_, Global(), tuple(), *_], _]:
            return kind.startswith("torch.") and kind.endswith((".DTensor", ".ShardedTensor"))
    return False


def share_of(file: File, name: str, node: Instance, dtype: DType, local: Local) -> Share:
    _, _, (_, _, shape, *_), state = node.arguments
    headers.check_shape(file, name, dtype, shape)
    match state:
        case [_, {"_local_tensor": tensor, "_spec": Instance(state=dict(spec))}]:
            return _of_dtensor(file, name, dtype, shape, local(tensor), spec)
        case [
            list(shards),
            _,
            Instance(state={"global_rank": int(rank), "global_world_size": int(ranks)}),
            *_,
        ]:
            pieces = tuple(_of_shard(file, name, shard, local) for shard in shards)
            return Share(dtype, shape, pieces, rank, ranks)
    raise _unreadable(file, name, "in a form that streamvit does not read")


def _of_shard(file: File, name: str, shard: Any, local: Local) -> Piece:
    fields = fields_of(shard)
    match fields_of(fields.get("metadata")).get("shard_offsets"):
        case [*corner] if all(map(headers.is_count, corner)):
            return Piece(local(fields.get("tensor")), tuple(corner))
    raise file.damaged(f"a shard of {name!r} does not say where it belongs")


def _of_dtensor(
    file: File, name: str, dtype: DType, shape: Shape, array: Array, spec: dict[Any, Any]
) -> Share:
    mesh = fields_of(spec.get("mesh"))
    match spec.get("placements"), mesh.get("_coordinate_on_dim"):
        case [*placements], [*place] if len(placements) == len(place) and _are_counts(place):
            axes = [_divided_axis(file, name, each, len(shape)) for each in placements]
        case _:
            raise _unreadable(file, name, "on a mesh that streamvit does not read")
    match spec.get("shard_order"):
        case [*entries] if not all(map(_is_outermost_first, entries)):
            raise _unreadable(file, name, "in an order of its own")
    order = tuple(
        tuple(index for index, divided in zip(place, axes, strict=True) if divided == axis)
        for axis in range(len(shape))
    )
    rank, members = mesh.get("_rank"), mesh.get("_flatten_rank_map", mesh.get("_flatten_mesh_list"))
    ranks = max(members, default=0) + 1 if _are_counts(members) else 1
    pieces = (Piece(array, order=order),)
    return Share(dtype, shape, pieces, rank if headers.is_count(rank) else None, ranks)


def _divided_axis(file: File, name: str, placement: Any, axes: int) -> int | None:
    match placement:
        case Instance(Global(kind)):
            kind, axis = kind.rpartition(".")[2], fields_of(placement).get("dim")
            if kind == "Replicate":
                return None
            if kind == "Shard" and isinstance(axis, int) and -axes <= axis < axes:
                return axis % axes
            raise _unreadable(file, name, f"as {kind!r}, which streamvit does not join")
    raise file.damaged(f"{name!r} has a placement that is not valid")


def _is_outermost_first(entry: Any) -> bool:
    match entry:
        case Instance(arguments=[_, [*mesh_axes]]) if _are_counts(mesh_axes):
            return mesh_axes == sorted(mesh_axes)
    return False


def _are_counts(values: Any) -> TypeGuard[Sequence[int]]:
    return isinstance(values, tuple | list) and all(map(headers.is_count, values))


def _unreadable(file: File, name: str, how: str) -> Error:
    return Error(
        f"{name!r} in {file} is divided among ranks {how}. "
        "Save the model again with torch.distributed.checkpoint."
    )

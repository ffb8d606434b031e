"""torch.distributed.checkpoint: a pickled `.metadata`, and a file of chunks from each rank.

Each chunk is a whole torch archive of one tensor, at some offset of such a file.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import pairwise
from math import prod
from typing import Any

from streamvit.errors import Error
from streamvit.formats import Entry, FolderFormat, Keys, torch
from streamvit.formats.common import headers, pickled_tensors, pickles
from streamvit.formats.common.pickles import Instance
from streamvit.io import limits
from streamvit.io.files import File, FileBytes, HeldBytes
from streamvit.io.remote.paths import Location
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Chunk, Strided, assemble
from streamvit.tensor.boxes import Shape

_METADATA = ".metadata"


def recognise(folder: Location) -> bool:
    return (folder / _METADATA).is_file() or any(folder.glob("*.distcp"))


def read(folder: Location) -> Iterator[Entry]:
    file = File.at(folder / _METADATA)
    match pickles.load(FileBytes.whole(file)).value:
        case Instance(
            state={"state_dict_metadata": dict(tensors), "storage_data": dict(stored)} as state
        ) if all(isinstance(name, str) for name in tensors):
            nesting = state.get("planner_data")
        case _:
            raise file.damaged("it is not the metadata of a distributed checkpoint")

    places: dict[str, dict[Shape, Any]] = defaultdict(dict)
    for index, place in stored.items():
        match index:
            case Instance(state={"fqn": str(name), "offset": Instance() as offset}):
                places[name][_size(file, offset)] = place
    _check_apart(file, (place for chunks in places.values() for place in chunks.values()))

    open_rank = cache(lambda name: File.at(headers.path_inside(folder, name, file)))
    count = limits.Tally(file, "chunks", limits.MOST_CHUNKS_IN_ALL)
    for name, description in tensors.items():
        is_tensor = isinstance(description, Instance) and isinstance(description.state, dict)
        describe = partial(_describe, file, open_rank, count, name, description, places[name])
        yield Entry(_keys(file, name, nesting), describe if is_tensor else None)


def _span(place: Any) -> tuple[str, int, int] | None:
    match place:
        case Instance(
            state={"relative_path": str(path), "offset": int(offset), "length": int(size)}
        ):
            return posixpath.normpath(path), offset, size
    return None


def _check_apart(file: File, places: Iterable[Any]) -> None:
    """Or one large archive could be parsed any number of times."""
    spans = sorted(filter(None, map(_span, places)))
    for (path, offset, size), (next_path, next_offset, _) in pairwise(spans):
        if path == next_path and offset + size > next_offset:
            raise file.damaged(f"its chunks overlap in {path!r}")


def _keys(file: File, name: str, nesting: Any) -> Keys:
    keys = nesting.get(name) if isinstance(nesting, dict) else None
    if keys and isinstance(keys, tuple):
        limits.check_depth(file, len(keys))
        if all(isinstance(key, str | int) for key in keys):
            return tuple(map(str, keys))
    return (name,)


def _size(file: File, size: Any) -> Shape:
    match size:
        case Instance(arguments=[tuple(sizes)]):
            limits.check_limit(file, "axes in a tensor", len(sizes), limits.MOST_AXES)
            if all(map(headers.is_count, sizes)):
                return sizes
    raise file.damaged("it has a size that is not valid")


def _describe(
    file: File,
    open_rank: Callable[[str], File],
    count: limits.Tally,
    name: str,
    description: Instance,
    places: Mapping[Shape, Any],
) -> Array:
    match description.state:
        case {
            "properties": Instance(state=[reference, *_] | {"dtype": reference}),
            "size": size,
            "chunks": list(listed),
        }:
            dtype, shape = pickled_tensors.dtype_of(file, name, reference), _size(file, size)
        case _:
            raise file.damaged(f"{name!r} is not a valid tensor")
    headers.check_shape(file, name, dtype, shape)
    if prod(shape) == 0:
        return Strided.in_c_order(HeldBytes(file, b""), dtype, shape)

    count.add(len(listed))
    unread = dict(places)
    chunks = []
    for each in listed:
        state = each.state if isinstance(each, Instance) and isinstance(each.state, dict) else {}
        corner, sizes = _size(file, state.get("offsets")), _size(file, state.get("sizes"))
        if prod(sizes) == 0:  # A rank with no share of this tensor.
            continue
        array = _read_chunk(file, open_rank, name, unread.pop(corner, None))
        has_every_axis = len(corner) == len(sizes) == len(shape)
        if (array.dtype, array.shape) != (dtype, sizes) or not has_every_axis:
            raise file.damaged(f"a chunk of {name!r} is not as its metadata says")
        box = tuple(range(start, start + size) for start, size in zip(corner, sizes, strict=True))
        chunks.append(Chunk(box, array))
    whole = assemble(boxes.whole(shape), chunks)
    if whole is None:
        raise file.damaged(f"the chunks of {name!r} do not fit together into {list(shape)}")
    return whole


def _read_chunk(file: File, open_rank: Callable[[str], File], name: str, place: Any) -> Array:
    match place:
        case Instance(state={"transform_descriptors": [_, *_]}):
            raise Error(
                f"{name!r} in {file.path.parent} went through an extension, such as compression, "
                "which streamvit does not read. Save it again without _extensions."
            )
    if span := _span(place):
        path, offset, size = span
        match torch.read_archive(FileBytes.whole(open_rank(path)).part(offset, size)):
            case [Entry((), describe)] if describe:
                return describe()
    raise file.damaged(f"a chunk of {name!r} is missing")


FORMAT = FolderFormat("torch-distributed", recognise, read, writer=None)

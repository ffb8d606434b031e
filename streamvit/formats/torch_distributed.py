"""torch.distributed.checkpoint: a pickled `.metadata`, and a file of chunks from each rank.

Each chunk is a whole torch archive of one tensor, at some offset of such a file. Or all of a
file's chunks are one safetensors file at its end, and each is said to lie where that starts.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from math import prod
from typing import Any

from streamvit.errors import DamagedError, Error, NotFoundError, listing
from streamvit.formats import Entry, FolderFormat, Keys, safetensors, torch
from streamvit.formats.common import headers, pickled_tensors, pickles
from streamvit.formats.common.pickles import Instance
from streamvit.io import documents, limits
from streamvit.io.files import File, FileBytes
from streamvit.io.remote.paths import Location
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array
from streamvit.tensor.boxes import Shape
from streamvit.tensor.chunks import Chunk, assemble

_METADATA = ".metadata"
_OF_A_RANK = re.compile(r"__([0-9]{1,6})(\.metadata|_[0-9]+\.distcp)")


def recognise(folder: Location) -> bool:
    return (folder / _METADATA).is_file() or any(folder.glob("*.distcp"))


def is_member(path: Location) -> bool:
    return path.name == _METADATA or bool(_OF_A_RANK.fullmatch(path.name))


class _Ranks:
    """The ranks' files of metadata, and those of chunks, each opened once."""

    def __init__(self, folder: Location, metadata: Sequence[File]) -> None:
        self.metadata = metadata
        self.open = cache(lambda name: File.at(headers.path_inside(folder, name, metadata[0])))
        self.safetensors = cache(self._read_safetensors)
        self.count = limits.Tally(metadata[0], "chunks", limits.MOST_CHUNKS_IN_ALL)

    def has_safetensors(self, path: str, offset: int) -> bool:
        return safetensors.recognise(documents.head(self._from(path, offset), 16))

    def _from(self, path: str, offset: int) -> FileBytes:
        return FileBytes.whole(self.open(path)).after(offset)

    def _read_safetensors(self, path: str, offset: int) -> dict[Keys, Entry]:
        return {entry.keys: entry for entry in safetensors.read_within(self._from(path, offset))}


def read(folder: Location) -> Iterator[Entry]:
    files = [File.at(path) for path in _metadata_files(folder)]
    descriptions: dict[str, list[Any]] = defaultdict(list)
    places: dict[str, dict[Shape, Any]] = defaultdict(dict)
    keys, saved_as = {}, {}
    for file in files:
        state = _load(file)
        for name, description in state["state_dict_metadata"].items():
            descriptions[name].append(description)
            keys[name] = _keys(file, name, state.get("planner_data"))
        for index, place in state["storage_data"].items():
            match index:
                case Instance(state={"fqn": str(name), "offset": Instance() as offset}):
                    places[name].setdefault(_size(file, offset), place)
        saved_as[file] = _saved_as(state)
    file = files[0]
    if odd := listing(each.path.name for each in files if saved_as[each] != saved_as[file]):
        raise DamagedError(
            f"In {folder}, {odd} and {file.path.name!r} were saved to different folders, so they "
            "are from different steps or runs. Copy the files of one checkpoint together."
        )

    ranks = _Ranks(folder, files)
    _check_apart(file, ranks, (place for chunks in places.values() for place in chunks.values()))
    for name, listed in descriptions.items():
        is_tensor = all(isinstance(x, Instance) and isinstance(x.state, dict) for x in listed)
        make_array = partial(_array_of, ranks, name, listed, places[name])
        yield Entry(keys[name], make_array if is_tensor else None)


def _metadata_files(folder: Location) -> list[Location]:
    """List the metadata files. With `use_collectives=False` each rank has one for its chunks."""
    found = [each for path in folder.iterdir() if (each := _OF_A_RANK.fullmatch(path.name))]
    if (folder / _METADATA).is_file() or not any(each[2] == _METADATA for each in found):
        return [folder / _METADATA]
    names = [f"__{rank}{_METADATA}" for rank in range(max(int(each[1]) for each in found) + 1)]
    present = {each[0] for each in found}
    if missing := listing(name for name in names if name not in present):
        raise NotFoundError(
            f"Ranks' files are missing from {folder}: {missing}. Gather the files of all ranks, "
            "from every node, in that folder."
        )
    return [folder / name for name in names]


def _load(file: File) -> dict[Any, Any]:
    match state := pickles.fields_of(pickles.load(FileBytes.whole(file)).value):
        case {"state_dict_metadata": dict(tensors), "storage_data": dict()}:
            if all(isinstance(name, str) for name in tensors):
                return state
    raise file.damaged("it is not the metadata of a distributed checkpoint")


def _saved_as(state: Mapping[Any, Any]) -> str | None:
    """Return the folder's name at saving, which alone tells one step's files from another's."""
    match state.get("storage_meta"):
        case Instance(state={"checkpoint_id": str(path) | Instance(arguments=[*_, str(path)])}):
            return posixpath.basename(path.rstrip("/"))
    return None


def _span(place: Any) -> tuple[str, int, int] | None:
    match pickles.fields_of(place):
        case {"relative_path": str(path), "offset": int(offset), "length": int(size)}:
            return posixpath.normpath(path), offset, size
    return None


def _check_apart(file: File, ranks: _Ranks, places: Iterable[Any]) -> None:
    """Refuse chunks that overlap, or one large archive could be parsed any number of times."""
    spans = sorted(filter(None, map(_span, places)))
    for (path, offset, size), (next_path, next_offset, _) in pairwise(spans):
        if path != next_path or offset + size <= next_offset:
            continue
        if offset != next_offset or not ranks.has_safetensors(path, offset):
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


def _array_of(ranks: _Ranks, name: str, descriptions: list[Any], places: dict[Shape, Any]) -> Array:
    files, file = ranks.metadata, ranks.metadata[0]
    kinds, listed = set(), []
    for description in descriptions:
        match description.state:
            case {
                "properties": Instance(state=[reference, *_] | {"dtype": reference}),
                "size": size,
                "chunks": list(own),
            }:
                kinds.add((pickled_tensors.dtype_of(file, name, reference), _size(file, size)))
                ranks.count.add(len(own))
                listed += own
            case _:
                raise file.damaged(f"{name!r} is not a valid tensor")
    if len(kinds) > 1:
        raise file.damaged(f"the other ranks give {name!r} another dtype or shape")
    [(dtype, shape)] = kinds
    headers.check_shape(file, name, dtype, shape)
    if prod(shape) == 0:
        return headers.empty(file, dtype, shape)

    unread = dict(places)
    states = map(pickles.fields_of, listed)
    spots = [(_size(file, each.get("offsets")), _size(file, each.get("sizes"))) for each in states]
    chunks = []
    # Ranks that saved on their own have each saved the chunks that they share.
    for corner, sizes in dict.fromkeys(spots) if len(files) > 1 else spots:
        if prod(sizes) == 0:  # A rank with no share of this tensor.
            continue
        array = _read_chunk(file, ranks, name, corner, unread.pop(corner, None))
        has_every_axis = len(corner) == len(sizes) == len(shape)
        if (array.dtype, array.shape) != (dtype, sizes) or not has_every_axis:
            raise file.damaged(f"a chunk of {name!r} is not as its metadata says")
        chunks.append(Chunk(boxes.at(corner, sizes), array))
    whole = assemble(boxes.whole(shape), chunks)
    if whole is None and file.path.name != _METADATA:
        raise NotFoundError(
            f"The chunks of {name!r} in {file.path.parent} do not make up {list(shape)}. Check "
            f"that '__{len(files)}{_METADATA}' and the files of later ranks are not missing."
        )
    if whole is None:
        raise file.damaged(f"the chunks of {name!r} do not fit together into {list(shape)}")
    return whole


def _read_chunk(file: File, ranks: _Ranks, name: str, corner: Shape, place: Any) -> Array:
    match place:
        case Instance(state={"transform_descriptors": [_, *_]}):
            raise Error(
                f"{name!r} in {file.path.parent} went through an extension, such as compression, "
                "which streamvit does not read. Save it again without _extensions."
            )
    if span := _span(place):
        path, offset, size = span
        if ranks.has_safetensors(path, offset):
            entry = ranks.safetensors(path, offset).get((name,))
            if entry and entry.share and (piece := entry.share().pieces[0]).corner == corner:
                return piece.array
        else:
            archive = FileBytes.whole(ranks.open(path)).section(offset, size)
            match torch.open_archive(archive).entries():
                case [Entry((), make_array)] if make_array:
                    return make_array()
    raise file.damaged(f"a chunk of {name!r} is missing")


FORMAT = FolderFormat("torch-distributed", recognise, read, writer=None)

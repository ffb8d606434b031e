"""What a file format provides: to list a file's tensors, and to lay a new file out.

Each format is one module here, with an entry in `registry`. Formats know nothing of models.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from streamvit.errors import Error
from streamvit.io import limits
from streamvit.io.files import File
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.block_types import BlockType
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import DType

Keys = tuple[str, ...]

INDEX_ENDING = ".index.json"  # Of the file that lists the shards, in any format.


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of a tensor. Its file gives its corner, or else its order."""

    array: Array
    corner: Shape = ()
    order: tuple[Shape, ...] = ()  # For each axis, what sorts the pieces along it.


@dataclass(frozen=True, slots=True)
class Share:
    """What one rank's file holds of a tensor that is divided among several."""

    dtype: DType
    shape: Shape | None  # Of the whole, where the file says.
    pieces: tuple[Piece, ...]
    rank: int | None = None
    ranks: int = 1  # There were at least so many.


@dataclass(slots=True)  # A frozen one takes three times as long to make, and there may be 100,000.
class Entry:
    """Something that a checkpoint holds, under one key for each level of nesting."""

    keys: Keys
    # Called only if the tensor is wanted, so that one which is left out cannot stop the run.
    # None for what is not a weight: a setting, a text, an object.
    make_array: Callable[[], Array] | None
    share: Callable[[], Share] | None = None  # Where `make_array` may give only a rank's piece.
    blocks: BlockType | None = None  # As a tensor has it.


class TextArrayError(Error):
    """An entry turns out to be an array of strings or of pickled objects, and so no weight."""


@dataclass(frozen=True, slots=True)
class Data:
    """The next `size` bytes of a tensor, in C order."""

    tensor: Tensor
    size: int


@dataclass(frozen=True, slots=True)
class Late:
    """Bytes that are made last, from the CRC-32 of each tensor's data, by name."""

    size: int
    render: Callable[[Mapping[str, int]], bytes]


Segment = bytes | Tensor | Data | Late  # A tensor stands for all its bytes.
Files = Mapping[str, Sequence[Segment]]  # By relative path. The one that lists the others is last.


def size_of(segment: Segment) -> int:
    if isinstance(segment, Tensor):
        return segment.nbytes
    return len(segment) if isinstance(segment, bytes) else segment.size


@dataclass(frozen=True)
class FileFormat:
    name: str
    suffixes: tuple[str, ...]
    dtypes: Collection[DType]
    recognise: Callable[[bytes], bool]  # Sees the first bytes of a file.
    read: Callable[[File], Iterable[Entry]]
    lay_out: Callable[[Sequence[Tensor]], Sequence[Segment]]  # A file, from first byte to last.
    is_tree: bool = False  # Nesting is part of a tensor's name, and is written as "/".
    shard_stem: str = "model"
    # The same under one key, if its files are wrapped where a consumer asks for that.
    lay_out_under: Callable[[str, Sequence[Tensor]], Sequence[Segment]] | None = None
    # What its consumer must know, given the size of the largest file.
    advise: Callable[[int], Sequence[str]] = lambda size: ()
    # A last look at a finished file, before it is published.
    validate: Callable[[Path], None] = lambda path: None


@dataclass(frozen=True)
class FolderWriter:
    dtypes: Collection[DType]
    lay_out: Callable[[Sequence[Tensor]], Files]
    # The entries of a folder that make up an older checkpoint, the one that lists them first.
    older: Callable[[Location], Sequence[Location]]


@dataclass(frozen=True)
class FolderFormat:
    name: str
    recognise: Callable[[Location], bool]
    read: Callable[[Location], Iterable[Entry]]
    writer: FolderWriter | None
    is_tree: bool = False
    # The folder to read, where the one that is named may hold several checkpoints.
    choose: Callable[[Location, Ledger], Location] = lambda folder, ledger: folder


Format = FileFormat | FolderFormat

Tree = dict[str, "Tree | Tensor"]


def build_tree(tensors: Sequence[Tensor]) -> Tree:
    """Nest tensors by their names, for the formats whose nesting is written as "/"."""
    root: Tree = {}
    for tensor in tensors:
        *parents, last = tensor.name.split("/")
        node: Tree | Tensor = root
        for key in parents:
            node = node.setdefault(key, {}) if isinstance(node, dict) else node
        if isinstance(node, Tensor) or last in node or len(parents) >= limits.MOST_DEPTH:
            raise Error(
                f"{tensor.name!r} does not fit in a tree: it nests too deeply, or one tensor's "
                "name would be both a leaf and a branch. Choose a flat format, such as npz."
            )
        node[last] = tensor
    return root

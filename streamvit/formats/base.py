"""What a file format provides. Formats know bytes and nothing of models."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from streamvit.dtypes import DType
from streamvit.lazy.storage import Checksum, File
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Contents:
    """What a file's headers list."""

    tensors: Sequence[Tensor]
    checksums: Sequence[Checksum] = ()
    texts: Sequence[str] = ()  # The names of entries that hold text instead of a tensor.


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


Segment = bytes | Data | Late


def size_of(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.size


@dataclass(frozen=True)
class Reader:
    recognise: Callable[[bytes], bool]  # Sees the first bytes of the file.
    read: Callable[[File], Contents]


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    dtypes: Collection[DType]
    lay_out: Callable[[Sequence[Tensor]], Sequence[Segment]]  # A file, from first byte to last.
    reader: Reader | None
    shard_stem: str = "model"
    # What its consumer must know, given the size of the largest file.
    advise: Callable[[int], Sequence[str]] = lambda size: ()
    # A last look at a finished file, before it is published.
    validate: Callable[[Path], None] = lambda path: None

"""The lazy tensor: a named array that knows which source tensors it came from.

Its array only describes where the values are, and reads any region of them on request.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from types import EllipsisType
from typing import Any, SupportsIndex

import numpy as np

from streamvit.errors import Error
from streamvit.io.workspace import Buffer, Workspace, allocate
from streamvit.sizes import KIB, MIB
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array
from streamvit.tensor.block_types import BlockType
from streamvit.tensor.boxes import Shape
from streamvit.tensor.device import Device
from streamvit.tensor.dtypes import DType
from streamvit.tensor.kernels import CastOverflowError
from streamvit.tensor.reader import Reader

Index = SupportsIndex | slice | EllipsisType


@dataclass(frozen=True, slots=True, repr=False)
class Tensor:
    """A handle on values that stay on disk until `numpy` or `torch` asks for them."""

    name: str
    array: Array
    origins: tuple[str, ...]
    generated: str = ""  # Why it exists, if the source lacks it.
    changed: str = ""  # How its values differ from the source's, a cast aside.
    blocks: BlockType | None = None  # The quantized type of GGUF, of which the array is the bytes.

    @property
    def origin(self) -> str:
        """The name by which a message calls it."""
        return self.origins[0] if self.origins else self.name

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def nbytes(self) -> int:
        return prod(self.array.shape) * self.array.dtype.size

    def altered(self, array: Array, how: str) -> "Tensor":
        return replace(self, array=array, changed="; ".join(filter(None, [self.changed, how])))

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "Tensor":
        """Take a lazy region, by integers, slices with a positive step, and `...`."""
        indices = list(key) if isinstance(key, tuple) else [key]
        gap = next((place for place, index in enumerate(indices) if index is ...), len(indices))
        before, after = indices[:gap], indices[gap + 1 :]
        skipped = len(self.shape) - len(before) - len(after)
        if skipped < 0:
            raise IndexError(f"too many indices for {self!r}")
        indices = [*before, *[slice(None)] * skipped, *after]
        box = tuple(_select(index, size) for index, size in zip(indices, self.shape, strict=True))
        shape = tuple(len(box[axis]) for axis, at in enumerate(indices) if isinstance(at, slice))
        return replace(self, array=self.array.crop(box).reshape(shape))

    def numpy(self) -> Buffer:
        """Read the values into a new array. bfloat16 and float8 come as ml_dtypes' types."""
        result = np.empty(self.shape, self.dtype.to_numpy())
        with self._reading(allocate) as workspace:
            self.array.read(result.view(self.dtype.carrier), workspace)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Buffer:
        return np.asarray(self.numpy(), dtype)

    def torch(self, device: Any = "cpu") -> Any:
        """Read the values into a new `torch.Tensor`. For a GPU they pass a few MiB at a time."""
        chosen = Device(device)
        result = chosen.empty(self.shape, self.dtype)
        with self._reading(chosen.allocate) as workspace:
            chosen.fill(self.array, result, workspace)
        return result

    @contextmanager
    def _reading(self, allocate: Callable[[int], Buffer]) -> Iterator[Workspace]:
        try:
            with Reader([(self.name, self.array)]) as reader:
                yield reader.workspace(self.name, allocate(8 * MIB))
        except CastOverflowError:
            raise overflow_error([self]) from None


@dataclass(frozen=True)
class Bundle:
    """Tensors that mean nothing apart: those of a quantized layer, or of an adapter's."""

    what: str  # Completes "The source holds ...".
    is_adapter: bool
    tensors: Sequence[Tensor]  # All but the bias, which is an ordinary one.


def _select(index: Index, size: int) -> range:
    if isinstance(index, slice):
        selected = range(size)[index]
        if selected.step < 0:
            raise IndexError("a slice's step must be positive")
        return selected
    if isinstance(index, bool | EllipsisType):
        raise IndexError("an index is made of integers, slices and at most one '...'")
    position = operator.index(index)
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for an axis of size {size}")
    return range(position % size, position % size + 1)


def overflow_error(
    tensors: Sequence[Tensor], scratch_folder: Path | None = None, remedy: str = ""
) -> Error:
    """Make the refusal of a cast that overflowed in one of these, with the worst value of all."""
    found = ((each, value) for each in tensors for value in _overflows(each, scratch_folder))
    tensor, largest = max(found, key=lambda pair: abs(pair[1]))
    remedy = remedy or {
        DType.FLOAT16: "Use --dtype bfloat16, which has the range of float32, or --dtype float32.",
        DType.BFLOAT16: "Use --dtype float32.",
    }.get(tensor.dtype, "Leave --dtype out.")
    return Error(
        f"{tensor.name!r} holds {largest:g}, which would become infinite in {tensor.dtype}. "
        + remedy
    )


def _overflows(tensor: Tensor, scratch_folder: Path | None) -> Iterator[float]:
    array = tensor.array
    with Reader([(tensor.name, array)], scratch_folder) as reader:
        workspace = reader.workspace(tensor.name, allocate(1 * MIB))
        # Small enough to be cast in one go, so that no overflow hides a later one.
        for box in boxes.tiles(array.shape, 32 * KIB, array.fast_axis):
            out, rest = workspace.carve(boxes.shape_of(box), array.dtype.carrier)
            try:
                array.crop(box).read(out, rest)
            except CastOverflowError as overflow:
                yield overflow.largest

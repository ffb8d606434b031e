"""Arrays whose values are computed: constants, and weighted sums of another array's rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from streamvit.deferred import Buffer, np
from streamvit.dtypes import BY_NAME, DType
from streamvit.lazy import boxes
from streamvit.lazy.arrays import Array, Cast, Strided
from streamvit.lazy.boxes import Box, Shape
from streamvit.lazy.interpolation import Taps
from streamvit.lazy.workspace import Read, Source, Workspace

# Elements at a time, so that the temporaries fit in a thread's allowance.
_PIECE = 1 << 14


def held(values: Buffer) -> Array:
    """A small array that is in memory already."""
    return Strided.in_c_order(_Held(values.tobytes()), BY_NAME[values.dtype.name], values.shape)


def filled(value: float, dtype: DType, shape: Shape) -> Array:
    stored = dtype if dtype.is_in_numpy else DType.FLOAT32
    # Zero is all zero bits in every type that a weight can have.
    if value == 0:
        return Strided(_Held(bytes(dtype.size)), dtype, shape, (0,) * len(shape))
    source = _Held(np.array(value, stored.value).tobytes())
    return as_type(Strided(source, stored, shape, (0,) * len(shape)), dtype)


def mixed(array: Array, rows: Taps, columns: Taps) -> Array:
    """Resample a float array of [rows, columns, channels]. The result has its dtype."""
    wide = DType.FLOAT64 if array.dtype is DType.FLOAT64 else DType.FLOAT32
    source = _Mixed(as_type(array, wide), rows, columns)
    return as_type(Strided.in_c_order(source, wide, source.shape), array.dtype)


def as_type(array: Array, dtype: DType) -> Array:
    return array if array.dtype is dtype else Cast(array, dtype)


@dataclass(frozen=True, slots=True)
class _Held:
    content: bytes

    def sources(self) -> Iterator[Source]:
        yield self

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            out[...] = np.frombuffer(self.content, out.dtype, len(out), start * out.itemsize)

        yield read


@dataclass(frozen=True, slots=True, eq=False)
class _Mixed:
    array: Array
    rows: Taps
    columns: Taps

    @property
    def shape(self) -> Shape:
        return len(self.rows.indices), len(self.columns.indices), self.array.shape[2]

    def sources(self) -> Iterator[Source]:
        return self.array.sources()

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            values = out.view(self.array.dtype.value)
            for box in boxes.boxes_of_run(self.shape, start, start + len(out)):
                shape = boxes.shape_of(box)
                with np.errstate(all="ignore"):
                    self._fill(box, values[: prod(shape)].reshape(shape), workspace)
                values = values[prod(shape) :]

        yield read

    def _fill(self, box: Box, out: Buffer, workspace: Workspace) -> None:
        rows, columns, channels = box
        indices, weights = self.columns.indices[columns], self.columns.weights[columns]
        step = max(1, _PIECE // max(self.array.shape[1], len(columns)))
        for place, row in enumerate(rows):
            for first in range(0, len(channels), step):
                line = self._line(row, channels[first : first + step], workspace)
                out[place, :, first : first + step] = sum(
                    line[index] * weight[:, None]
                    for index, weight in zip(indices.T, weights.T, strict=True)
                )

    def _line(self, row: int, channels: range, workspace: Workspace) -> Buffer:
        """One row of the result, before its columns are mixed."""
        width, dtype = self.array.shape[1], self.array.dtype
        line = np.zeros((width, len(channels)))
        bits = np.empty((1, *line.shape), dtype.carrier)
        for index, weight in zip(self.rows.indices[row], self.rows.weights[row], strict=True):
            box = (range(index, index + 1), range(width), channels)
            self.array.crop(box).read(bits, workspace)
            line += bits[0].view(dtype.value) * weight
        return line

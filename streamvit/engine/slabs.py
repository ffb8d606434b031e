"""A slab is a box of one tensor: read whole, and written run by run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import prod

import numpy as np
from zlib_ng import zlib_ng

from streamvit.deferred import Buffer
from streamvit.engine.plan import Placement, PlannedFile
from streamvit.engine.workers import Turn, Workers
from streamvit.engine.writer import Writer
from streamvit.lazy import boxes
from streamvit.lazy.casts import CastOverflowError
from streamvit.lazy.device import Device
from streamvit.lazy.reader import Reader
from streamvit.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Slab:
    placement: Placement
    box: boxes.Box
    unit: int  # Its number in the file.
    turn: Turn | None  # Slabs that share the decoder, or a scratch file, read one after another.

    @property
    def size(self) -> int:
        return prod(boxes.shape_of(self.box)) * self.placement.tensor.dtype.size

    @property
    def offset(self) -> int:
        """Where it starts in the file."""
        tensor = self.placement.tensor
        start = next(boxes.runs(tensor.shape, self.box))[0].start * tensor.dtype.size
        return next(self.placement.extents.locate(start, 1))[0]


class TensorOverflowError(Exception):
    """Its message needs a pass over the whole tensor, once the threads have stopped."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def slabs_of(
    file: PlannedFile, first_unit: int, size: int, reader: Reader, workers: Workers
) -> Iterator[Slab]:
    for number, unit in islice(enumerate(file.units()), first_unit, None):
        array = unit.placement.tensor.array
        takes_turns = reader.takes_turns(unit.placement.tensor.name)
        for box in boxes.tiles(array.shape, size // array.dtype.size, array.fast_axis, unit.box):
            yield Slab(unit.placement, box, number, workers.next_turn() if takes_turns else None)


def read_box(
    tensor: Tensor, box: boxes.Box, reader: Reader, memory: Buffer, device: Device | None = None
) -> tuple[Buffer, Buffer]:
    """The box's bits, and the memory that they leave."""
    workspace = reader.workspace(tensor.name, memory)
    out, rest = workspace.carve(boxes.shape_of(box), tensor.dtype.carrier)
    try:
        if device:
            device.read(tensor.array.crop(box), out, rest)
        else:
            tensor.array.crop(box).read(out, rest)
    except CastOverflowError:
        raise TensorOverflowError(tensor) from None
    return out, rest.memory


def write_slab(slab: Slab, out: Buffer, writer: Writer, wants_crc: bool) -> int:
    """Returns the slab's share of its tensor's CRC-32, which is the XOR of all the shares."""
    extents, size = slab.placement.extents, out.itemsize
    share, rest = 0, out.reshape(-1).view(np.uint8)
    for elements, length in boxes.runs(slab.placement.tensor.shape, slab.box):
        starts = range(elements.start * size, elements.stop * size, elements.step * size)
        count, width = len(starts), length * size
        rows, rest = rest[: count * width].reshape(count, width), rest[count * width :]
        if offsets := extents.locate_rows(starts, width):
            writer.write_rows(offsets, rows)
        else:
            for start, row in zip(starts, rows, strict=True):
                for offset, part in extents.locate(start, width):
                    writer.write(offset, row[part].data)
        if wants_crc:
            share ^= _shift(_crc_of_rows(rows, starts.step), extents.size - starts[-1] - width)
    return share


def _crc_of_rows(rows: Buffer, step: int) -> int:
    crc = 0
    for each in list(map(zlib_ng.crc32, rows)):
        crc = zlib_ng.crc32_combine(crc, each, step)
    return crc


def _shift(crc: int, following: int) -> int:
    return zlib_ng.crc32_combine(crc, 0, following)

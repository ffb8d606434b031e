"""A slab is a box of one tensor: read whole, and written run by run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import prod

from zlib_ng import zlib_ng

from streamvit.engine.plan import Placement, PlannedFile
from streamvit.engine.workers import Turn, Workers
from streamvit.engine.writer import Writer
from streamvit.lazy import boxes
from streamvit.lazy.casts import CastOverflowError
from streamvit.lazy.device import Device
from streamvit.lazy.reader import Reader
from streamvit.lazy.workspace import Buffer, bytes_of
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
        start = next(boxes.runs(tensor.shape, self.box)).start * tensor.dtype.size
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
    tensor = slab.placement.tensor
    share = 0
    rest = bytes_of(out)
    for run in boxes.runs(tensor.shape, slab.box):
        start, length = run.start * out.itemsize, len(run) * out.itemsize
        data, rest = rest[:length], rest[length:]
        for offset, part in slab.placement.extents.locate(start, length):
            writer.write(offset, data[part])
        if wants_crc:
            following = slab.placement.extents.size - start - length
            share ^= zlib_ng.crc32_combine(zlib_ng.crc32(data), 0, following)
    return share

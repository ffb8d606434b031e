"""A sink is where slabs go. Each kind is one module here, and `engine/loop.py` feeds them all."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from streamvit.engine.plan import Unit
from streamvit.engine.workers import Turn
from streamvit.errors import DamagedError
from streamvit.io.workspace import Buffer
from streamvit.tensor import Tensor
from streamvit.tensor.boxes import Box, whole
from streamvit.tensor.device import Device
from streamvit.tensor.reader import Reader

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Slab:
    """A box of a unit, of a few MiB."""

    unit: Unit
    box: Box
    readers: Sequence[Reader]  # One for each of the unit's tensors.
    turn: Turn | None  # Slabs that share the decoder, or a scratch file, read one after another.
    size: int  # In its first tensor, in bytes.

    @property
    def tensor(self) -> Tensor:
        return self.unit.tensors[0]

    @property
    def is_whole(self) -> bool:
        return self.size == self.unit.tensors[0].nbytes

    def read(self, memory: Buffer, device: Device | None = None) -> list[Buffer]:
        """Read the box from each tensor, and end its turn so that the rest is done in parallel."""
        found = []
        for tensor, reader in zip(self.unit.tensors, self.readers, strict=True):
            array, workspace = tensor.array.crop(self.box), reader.workspace(tensor.name, memory)
            bits, rest = workspace.carve(array.shape, array.dtype.carrier)
            if device:
                device.read(array, bits, rest)
            else:
                array.read(bits, rest)
            found.append(bits)
            memory = rest.memory
        if self.turn:
            self.turn.end()
        return found


class Sink(ABC, Generic[Result]):
    sides: Sequence[Sequence[Tensor]]  # The tensors in their order: one series, or two to compare.
    slab_size: int
    scratch_folder: Path | None = None  # None for the system's own.
    device: Device | None = None  # The one that the threads' buffers are pinned for.
    resumed = 0  # The bytes that an earlier run has moved.
    checksums_passed = 0  # The first so many of the source's own. The loop counts on from here.
    verifies_checksums = True  # That reads all that they cover, however little the sink takes.
    checksums_first = False  # Must those of local files pass before the first slab is taken?
    overflow_remedy = ""

    @cached_property
    def stopping(self) -> threading.Event:
        """An event that is set once the loop is ending, for all that waits."""
        return threading.Event()

    def sections(self) -> Generator[Iterable[Unit], None, None]:
        """Yield the work, by default all in one. Each is finished before the next is asked."""
        groups = enumerate(zip(*self.sides, strict=True))
        yield (Unit(tensors, whole(tensors[0].shape), number) for number, tensors in groups)

    @abstractmethod
    def take(self, slab: Slab, memory: Buffer) -> Result:
        """Put the slab where it goes. Several threads do so at once, each with its own memory."""

    def take_together(self, slabs: Sequence[Slab], memory: Buffer) -> Sequence[Result] | None:
        """Take many small slabs at once. None if the sink has no quicker way than one by one."""
        return None

    def record(self, slab: Slab, result: Result) -> None:
        """Note a slab's result, on the caller's thread, once it and all before it are taken."""

    def on_damage(self, error: DamagedError) -> None:
        """React to a checksum of the source that does not match."""
        raise error

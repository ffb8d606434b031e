"""What a read may use. Readers carve their memory from one buffer, which therefore bounds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol

from streamvit.deferred import Buffer, np
from streamvit.lazy.boxes import Shape
from streamvit.lazy.decoder import Decoder
from streamvit.remote.fetcher import Fetcher

# Fills a flat, contiguous buffer with a source's elements, from the given one on.
Read = Callable[[int, Buffer], None]

_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Workspace:
    memory: Buffer
    decoder: Decoder
    fetcher: Fetcher | None = None

    def carve(self, shape: Shape, dtype: "np.dtype[Any]") -> tuple[Buffer, "Workspace"]:
        """An array from the front of the memory, and the workspace that is left."""
        size = prod(shape) * dtype.itemsize
        rest = Workspace(self.memory[size + -size % _ALIGNMENT :], self.decoder, self.fetcher)
        return self.memory[:size].view(dtype).reshape(shape), rest


class RowRead(ABC):
    """A `Read` with a quicker way for many rows."""

    @abstractmethod
    def rows(self, starts: range, out: Buffer) -> bool:
        """Fill each row of `out` from its start, or return False."""


class Source(Protocol):
    """A flat sequence of elements."""

    def reader(self, workspace: Workspace) -> AbstractContextManager[Read]: ...

    def sources(self) -> Iterator["Source"]:
        """The sources that hold or decode its bytes, which may be this one alone."""


def allocate(size: int) -> Buffer:
    return np.empty(size, np.uint8)


def bytes_of(buffer: Buffer) -> memoryview:
    return buffer.reshape(-1).view(np.uint8).data

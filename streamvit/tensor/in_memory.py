"""Arrays whose values lie in no file: constants, and a program's own arrays."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from streamvit.errors import Error
from streamvit.io.workspace import Buffer, Read, Storage, Workspace
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Strided, as_type, reader_of_boxes
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.dtypes import BY_NAME, DType


def held(values: Buffer) -> Strided:
    """Make a lazy array from a copy of a few values."""
    return Strided.in_c_order(_Held(values.tobytes()), BY_NAME[values.dtype.name], values.shape)


def filled(value: float, dtype: DType, shape: Shape) -> Array:
    stored = dtype if dtype.is_in_numpy else DType.FLOAT32
    # Zero is all zero bits in every type that a weight can have.
    if value == 0:
        return Strided(_Held(bytes(dtype.size)), dtype, shape, (0,) * len(shape))
    storage = _Held(np.array(value, stored.value).tobytes())
    return as_type(Strided(storage, stored, shape, (0,) * len(shape)), dtype)


@dataclass(frozen=True, slots=True)
class _Held:
    content: bytes

    def storages(self) -> Iterator[Storage]:
        yield self

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            out[...] = np.frombuffer(self.content, out.dtype, len(out), start * out.itemsize)

        yield read


def is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, (np.ndarray, np.generic, *([torch.Tensor] if torch else [])))


def wrap(name: str, values: Any) -> Array:
    """Make a lazy array of NumPy's or torch's. It is not copied, and torch is not imported."""
    in_numpy = isinstance(values, np.ndarray | np.generic)
    if not in_numpy and _is_wrapper(values):
        raise Error(
            f"{name!r} is a {type(values).__name__}, whose values are not its own memory. Make it "
            "a plain tensor, as with full_tensor() or dequantize()."
        )
    dtype = values.dtype.name if in_numpy else str(values.dtype).removeprefix("torch.")
    is_dense = in_numpy or (str(values.layout) == "torch.strided" and not values.is_meta)
    if dtype not in BY_NAME or not is_dense:
        raise Error(
            f"{name!r} ({dtype}) is not a dense tensor of numbers. Make it one, or omit it."
        )
    storage = _Live(np.asarray(values) if in_numpy else values.detach())
    return Strided.in_c_order(storage, BY_NAME[dtype], tuple(values.shape))


def _is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


@dataclass(frozen=True, slots=True, eq=False)
class _Live:
    values: Any = field(metadata={"digested": False})
    # Nothing tells that a program's values are those of an earlier run, so none is resumed.
    token: bytes = field(default_factory=partial(os.urandom, 16))

    def storages(self) -> Iterator[Storage]:
        yield self

    def reader(self, workspace: Workspace) -> AbstractContextManager[Read]:
        return reader_of_boxes(tuple(self.values.shape), self._fill)

    def _fill(self, box: Box, out: Buffer) -> None:
        out.reshape(-1)[...] = _bytes(self.values[boxes.as_index(box)]).view(out.dtype)


def _bytes(values: Any) -> Buffer:
    if isinstance(values, np.ndarray):
        native = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        return native.reshape(-1).view(np.uint8)
    # A copy is contiguous, on the CPU, and has any lazy negation or conjugation applied.
    flat = values.new_empty(values.numel(), device="cpu")
    flat.view(values.shape).copy_(values)
    return np.asarray(flat.view(sys.modules["torch"].uint8))

"""A NumPy array or a torch tensor as a source. It is not copied, and torch is not imported."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from streamvit.deferred import Buffer, np
from streamvit.dtypes import BY_NAME
from streamvit.errors import Error
from streamvit.lazy import boxes
from streamvit.lazy.arrays import Array, Strided
from streamvit.lazy.workspace import Read, Source, Workspace


def is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, (np.ndarray, np.generic, *([torch.Tensor] if torch else [])))


def wrap(name: str, values: Any) -> Array:
    in_numpy = isinstance(values, np.ndarray | np.generic)
    dtype = values.dtype.name if in_numpy else str(values.dtype).removeprefix("torch.")
    is_dense = in_numpy or (str(values.layout) == "torch.strided" and not values.is_meta)
    if dtype not in BY_NAME or not is_dense:
        raise Error(
            f"{name!r} ({dtype}) is not a dense tensor of numbers. Make it one, or omit it."
        )
    source = Live(np.asarray(values) if in_numpy else values.detach())
    return Strided.in_c_order(source, BY_NAME[dtype], tuple(values.shape))


@dataclass(frozen=True, slots=True, eq=False)
class Live:
    values: Any

    def sources(self) -> Iterator[Source]:
        yield self

    @contextmanager
    def reader(self, workspace: Workspace) -> Iterator[Read]:
        def read(start: int, out: Buffer) -> None:
            for box in boxes.boxes_of_run(tuple(self.values.shape), start, start + len(out)):
                bits = _bytes(self.values[boxes.as_index(box)]).view(out.dtype)
                out[: len(bits)] = bits
                out = out[len(bits) :]

        yield read


def _bytes(values: Any) -> Buffer:
    if isinstance(values, np.ndarray):
        native = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        return native.reshape(-1).view(np.uint8)
    # A copy is contiguous, on the CPU, and has any lazy negation or conjugation applied.
    flat = values.new_empty(values.numel(), device="cpu")
    flat.view(values.shape).copy_(values)
    return np.asarray(flat.view(sys.modules["torch"].uint8))

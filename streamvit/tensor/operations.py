"""What a kernel computes with, so that one kernel gives the same bits in NumPy and in torch.

A kernel gets one of these as `xp`, and its values are that library's arrays. It may use:
- operators, indexing with positive steps, `reshape`, and `view(xp.int32)`;
- the functions and dtypes that both libraries have under one name, such as `xp.abs`;
- the methods below.

On a device it must keep to what IEEE 754 defines to the bit. So a sum of many floats, a root, and
a division by a plain number (CUDA multiplies by the inverse) are done on the host, between
`download` and `upload`. In NumPy those two cost nothing. torch has no arithmetic on unsigned
integers of more than a byte.
"""

from typing import Any, Literal

import numpy as np

from streamvit.io.workspace import Buffer
from streamvit.tensor.dtypes import DType
from streamvit.tensor.kernels import cast

Values = Any  # A NumPy array, or a torch tensor.
Extreme = Literal["maximum", "minimum"]


class Operations:
    """The operations in NumPy."""

    _library: Any = np

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)

    def upload(self, values: Buffer) -> Values:
        return values

    def download(self, values: Values) -> Buffer:
        return np.asarray(values)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Values:
        return np.empty(shape, dtype)

    def contiguous(self, values: Values) -> Values:
        return np.ascontiguousarray(values)

    def astype(self, values: Values, dtype: Any) -> Values:
        return values.astype(dtype)

    def in_float32(self, values: Values, dtype: DType) -> Values:
        """Cast contiguous floats of this dtype, or their bits. The result may be the same array."""
        if dtype is DType.FLOAT32:
            return values
        bits = np.empty(values.size, np.uint32)
        cast(values.view(dtype.carrier).reshape(-1), dtype, bits, DType.FLOAT32)
        return bits.view(np.float32).reshape(values.shape)

    def take(self, table: Values, indices: Values) -> Values:
        """Return `table[indices]`, or raise an IndexError."""
        return table.take(indices, axis=0)

    def repeat(self, values: Values, counts: Buffer, axis: int) -> Values:
        return values.repeat(counts, axis)

    def of_each_row(self, extreme: Extreme, rows: Values) -> Buffer:
        """Bring each row's extreme to the host. Rows are contiguous, and a small power of two."""
        choose, flat = getattr(np, extreme), rows.reshape(-1)
        # NumPy reduces short rows slowly, and has vectors only for contiguous values. So each
        # round makes one value of four, and the first of its two steps compares all neighbours.
        while len(flat) > 2 * len(rows):
            pairs = choose(flat[:-1], flat[1:])
            flat = choose(pairs[0::4], pairs[2::4])
        return np.asarray(choose(flat[0::2], flat[1::2]) if len(flat) > len(rows) else flat)


NUMPY = Operations()


class TorchOperations(Operations):
    def __init__(self, torch: Any, device: Any) -> None:
        self._library = torch
        self._device = device

    def upload(self, values: Buffer) -> Values:
        return self._library.from_numpy(values).to(self._device)

    def download(self, values: Values) -> Buffer:
        return np.asarray(values.cpu().numpy())

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Values:
        return self._library.empty(shape, dtype=dtype, device=self._device)

    def contiguous(self, values: Values) -> Values:
        # An axis of one element may keep any stride in `contiguous()`, and `view` minds that.
        return values.clone(memory_format=self.contiguous_format)

    def astype(self, values: Values, dtype: Any) -> Values:
        return values.to(dtype)

    def in_float32(self, values: Values, dtype: DType) -> Values:
        return values.view(getattr(self, dtype)).float()

    def take(self, table: Values, indices: Values) -> Values:
        indices = indices.long()
        # On a GPU, one that is out of range would end all use of the device.
        if ((indices < -len(table)) | (indices >= len(table))).any():
            raise IndexError
        return table[indices]

    def repeat(self, values: Values, counts: Buffer, axis: int) -> Values:
        return values.repeat_interleave(self.upload(counts), axis, output_size=int(counts.sum()))

    def of_each_row(self, extreme: Extreme, rows: Values) -> Buffer:
        choose = {"maximum": self.amax, "minimum": self.amin}[extreme]
        if rows.dtype.is_signed:
            return self.download(choose(rows, 1))
        # With the top bit flipped, signed integers have the order of unsigned ones.
        signed = getattr(self, f"int{8 * rows.itemsize}")
        top = self.iinfo(signed).min
        return self.download((choose(rows.view(signed) ^ top, 1) ^ top).view(rows.dtype))

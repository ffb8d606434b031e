"""Copy a strided view out of a flat source, through a small window."""

from itertools import product

from streamvit.deferred import Buffer, np
from streamvit.lazy.boxes import Shape, c_strides
from streamvit.lazy.workspace import Read, RowRead

# Reading through a gap of up to this many bytes costs less than another call.
_WIDEST_GAP = 32 * 1024
_BLOCK_ROWS = 256
_BLOCK_ROW_BYTES = 2048
_CACHE_LINE = 64


def gather(read: Read, offset: int, strides: Shape, out: Buffer, window: Buffer) -> None:
    """Set `out[index]` to the source's element `offset + index · strides`."""
    if out.size == 0:
        return
    # Go through the source in its own order: a transpose then happens in memory.
    strides = tuple(stride for stride, size in zip(strides, out.shape, strict=True) if size > 1)
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    ordered = out.squeeze().transpose(order)
    _gather_rows(read, offset, tuple(strides[axis] for axis in order), ordered, window)


def _gather_rows(read: Read, offset: int, strides: Shape, out: Buffer, window: Buffer) -> None:
    if out.flags.c_contiguous and strides == c_strides(out.shape):
        read(offset, out.reshape(-1))
        return

    stride, inner = strides[0], strides[1:]
    row_span = 1 + sum((size - 1) * step for size, step in zip(out.shape[1:], inner, strict=True))
    if row_span > len(window):
        for index, row in enumerate(out):
            _gather_rows(read, offset + index * stride, inner, row, window)
        return

    far_apart = (stride - row_span) * out.itemsize > _WIDEST_GAP
    if far_apart and out.flags.c_contiguous and inner == c_strides(out.shape[1:]):
        _read_rows(read, offset, stride, out.reshape(len(out), -1))
        return
    pitch = row_span if far_apart else stride
    batch = 1 + (len(window) - row_span) // max(pitch, 1)
    window_strides = [step * out.itemsize for step in (pitch, *inner)]
    for first in range(0, len(out), batch):
        rows = out[first : first + batch]
        start = offset + first * stride
        if far_apart:
            _read_rows(read, start, stride, window[: len(rows) * pitch].reshape(-1, pitch))
        else:
            read(start, window[: (len(rows) - 1) * pitch + row_span])
        copy(np.ndarray(rows.shape, out.dtype, window, strides=window_strides), rows)


def _read_rows(read: Read, offset: int, stride: int, out: Buffer) -> None:
    starts = range(offset, offset + len(out) * stride, stride)
    if not (isinstance(read, RowRead) and read.rows(starts, out)):
        for start, row in zip(starts, out, strict=True):
            read(start, row)


def copy(source: Buffer, out: Buffer) -> None:
    if out.ndim != 2 or out.strides[0] >= out.strides[1]:
        out[...] = source
        return
    # A transpose. Rows that lie a multiple of 4 KiB apart evict each other from the cache, so
    # blocks go through a staging array with longer rows: two to five times as fast.
    height, width = min(len(out), _BLOCK_ROWS), _BLOCK_ROW_BYTES // out.itemsize
    staging = np.empty((height, width + _CACHE_LINE // out.itemsize), out.dtype)
    for top, left in product(range(0, len(out), height), range(0, out.shape[1], width)):
        block = np.s_[top : top + height, left : left + width]
        rows, columns = out[block].shape
        staging[:rows, :columns] = source[block]
        out[block] = staging[:rows, :columns]

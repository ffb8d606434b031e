"""NumPy's .npz: a zip archive with one .npy member, a header and then data, for each array."""

import io
import warnings
from collections.abc import Sequence
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from streamvit.dtypes import DType
from streamvit.errors import Error
from streamvit.formats import headers, zip
from streamvit.formats.base import Contents, Format, Reader, Segment
from streamvit.lazy.storage import File, FileBytes
from streamvit.tensor import Tensor

# NumPy stores bfloat16 as two bytes of no type, and JAX's loaders read those as bfloat16.
_DESCRIPTIONS = {dtype: dtype.to_numpy().str for dtype in DType if dtype.is_in_numpy} | {
    DType.BFLOAT16: "|V2"
}
_DTYPES = {np.dtype(description): dtype for dtype, description in _DESCRIPTIONS.items()}
_SUFFIX = ".npy"
_MOST_HEADER_BYTES = 4096


def recognise(head: bytes) -> bool:
    return zip.first_name(head).endswith(_SUFFIX.encode())


def read(file: File) -> Contents:
    tensors, checksums = [], []
    with file.open() as stream:
        for name, checksum in zip.members(file, stream):
            tensors.append(_array(name.removesuffix(_SUFFIX), checksum.data, stream))
            checksums.append(checksum)
    return Contents(tensors, checksums)


def _array(name: str, member: FileBytes, stream: BinaryIO) -> Tensor:
    file, [start], size = member.file, member.extents.offsets, member.extents.size
    stream.seek(start)
    head = io.BytesIO(stream.read(min(size, _MOST_HEADER_BYTES)))
    try:
        with warnings.catch_warnings(action="ignore"):
            major, _ = npy.read_magic(head)
            read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(head)
    # NumPy evaluates the header as a Python literal, and lets the parser's errors through.
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError):
        raise file.damaged(f"its member {name!r} is not a NumPy array") from None
    if dtype not in _DTYPES:
        raise headers.unknown_dtype(file, name, dtype.str)
    data = FileBytes.at(file, start + head.tell(), size - head.tell())
    return headers.stored_tensor(name, _DTYPES[dtype], shape, data, fortran_order=fortran_order)


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    return zip.lay_out([_member(tensor) for tensor in tensors])


def _member(tensor: Tensor) -> zip.Member:
    if "\0" in tensor.name:
        raise Error(f"NumPy would cut the name {tensor.name!r} short. Choose another format.")
    head = io.BytesIO()
    description = _DESCRIPTIONS[tensor.dtype]
    npy.write_array_header_1_0(
        head, {"descr": description, "fortran_order": False, "shape": tensor.shape}
    )
    return zip.Member(tensor.name + _SUFFIX, head.getvalue(), tensor)


FORMAT = Format("npz", (".npz",), _DESCRIPTIONS, lay_out, Reader(recognise, read))

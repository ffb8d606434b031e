"""NumPy's .npz: a zip archive with one .npy member, a header and then data, for each array."""

import io
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from tokenize import TokenError

import numpy as np

from streamvit.errors import Error
from streamvit.formats import Entry, FileFormat, Segment, TextArrayError
from streamvit.formats.common import headers, zip
from streamvit.io import documents
from streamvit.io.compression import Encoded
from streamvit.io.files import File, FileBytes
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import DType

_DESCRIPTIONS = headers.NUMPY_CODES | {DType.BFLOAT16: "|V2"}
_SUFFIX = ".npy"
_USUAL_HEADER_BYTES = 192
_MOST_HEADER_BYTES = 4096


def recognise(head: bytes) -> bool:
    return zip.first_name(head).endswith(_SUFFIX.encode())


def read(file: File) -> Iterator[Entry]:
    for member_name, member in zip.members(FileBytes.whole(file)).items():
        name = member_name.removesuffix(_SUFFIX)
        yield Entry((name,), partial(_array_of, name, member))


def _array_of(name: str, member: FileBytes | Encoded) -> Array:
    file, npy = member.file, np.lib.format
    first = documents.head(member, _USUAL_HEADER_BYTES)
    is_whole = 12 + int.from_bytes(first[8:10], "little") <= _USUAL_HEADER_BYTES
    head = io.BytesIO(first if is_whole else documents.head(member, _MOST_HEADER_BYTES))
    try:
        with warnings.catch_warnings(action="ignore"):
            major, _ = npy.read_magic(head)
            read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran_order, described = read_header(head)
    # NumPy evaluates the header as a Python literal, and lets the parser's errors through.
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError):
        raise file.damaged(f"its member {name!r} is not a NumPy array") from None
    if described.hasobject:
        raise TextArrayError(f"{name!r} in {file} holds pickled objects, and not numbers.")
    dtype, big_endian = headers.numpy_dtype(file, name, described.str)
    data = member.after(head.tell())
    return headers.dense(
        name, dtype, shape, data, fortran_order=fortran_order, big_endian=big_endian
    )


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    names = {tensor.name for tensor in tensors}
    for tensor in tensors:
        if (hidden := tensor.name + _SUFFIX) in names:
            raise Error(
                f"NumPy would load the values of {tensor.name!r} for {hidden!r} too. "
                "Change one name with --rename, or choose another format."
            )
    return zip.lay_out([_member(tensor) for tensor in tensors])


def _member(tensor: Tensor) -> zip.Member:
    if "\0" in tensor.name:
        raise Error(f"NumPy would cut the name {tensor.name!r} short. Choose another format.")
    head = io.BytesIO()
    fields = {"descr": _DESCRIPTIONS[tensor.dtype], "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(head, fields)
    return zip.Member(tensor.name + _SUFFIX, head.getvalue(), tensor)


FORMAT = FileFormat("npz", (".npz",), _DESCRIPTIONS, recognise, read, lay_out)

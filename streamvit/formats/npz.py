"""NumPy's .npz: a zip archive with one .npy member, a header and then data, for each array."""

import io
import warnings
from collections.abc import Sequence
from functools import partial
from tokenize import TokenError

from streamvit.deferred import np
from streamvit.dtypes import DType
from streamvit.errors import Error
from streamvit.formats import headers, numpy_types, zip
from streamvit.formats.base import Contents, Entry, FileFormat, Segment
from streamvit.lazy.arrays import Array
from streamvit.lazy.encoded import Encoded
from streamvit.lazy.files import File
from streamvit.lazy.storage import FileBytes
from streamvit.tensor import Tensor

_DESCRIPTIONS = numpy_types.CODES | {DType.BFLOAT16: "|V2"}
_SUFFIX = ".npy"
_USUAL_HEADER_BYTES = 192
_MOST_HEADER_BYTES = 4096


def recognise(head: bytes) -> bool:
    return zip.first_name(head).endswith(_SUFFIX.encode())


def read(file: File) -> Contents:
    members = zip.members(FileBytes.whole(file))
    names = [(name.removesuffix(_SUFFIX), member) for name, member in members.items()]
    return Contents([Entry((name,), partial(_describe, name, member)) for name, member in names])


def _describe(name: str, member: FileBytes | Encoded) -> Array:
    file, npy = member.file, np.lib.format
    first = headers.head(member, _USUAL_HEADER_BYTES)
    is_whole = 12 + int.from_bytes(first[8:10], "little") <= _USUAL_HEADER_BYTES
    head = io.BytesIO(first if is_whole else headers.head(member, _MOST_HEADER_BYTES))
    try:
        with warnings.catch_warnings(action="ignore"):
            major, _ = npy.read_magic(head)
            read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran_order, described = read_header(head)
    # NumPy evaluates the header as a Python literal, and lets the parser's errors through.
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError):
        raise file.damaged(f"its member {name!r} is not a NumPy array") from None
    dtype, big_endian = numpy_types.parse(file, name, described.str)
    data = member.after(head.tell())
    return headers.dense(
        name, dtype, shape, data, fortran_order=fortran_order, big_endian=big_endian
    )


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    return zip.lay_out([_member(tensor) for tensor in tensors])


def _member(tensor: Tensor) -> zip.Member:
    if "\0" in tensor.name:
        raise Error(f"NumPy would cut the name {tensor.name!r} short. Choose another format.")
    head = io.BytesIO()
    description = _DESCRIPTIONS[tensor.dtype]
    np.lib.format.write_array_header_1_0(
        head, {"descr": description, "fortran_order": False, "shape": tensor.shape}
    )
    return zip.Member(tensor.name + _SUFFIX, head.getvalue(), tensor)


FORMAT = FileFormat("npz", (".npz",), _DESCRIPTIONS, recognise, read, lay_out)

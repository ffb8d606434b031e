"""A pickled dict of NumPy arrays, as AITemplate takes its weights."""

import re
from collections.abc import Sequence

from streamvit.formats import Entry, FileFormat, Segment
from streamvit.formats.common import headers, pickles
from streamvit.formats.common.pickled_tensors import Contents
from streamvit.io.files import File, FileBytes
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType


def recognise(head: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05]", head) is not None


def read(file: File) -> list[Entry]:
    return Contents(file, pickles.load(FileBytes.whole(file)).value).entries()


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    # ndarray(shape, dtype, buffer) is public and spelled alike in NumPy 1 and 2, unlike the
    # functions that NumPy's own pickles name. Over a bytearray it is writable, with no copy.
    segments: list[Segment] = [pickles.protocol(5) + pickles.EMPTY_DICT]
    for tensor in tensors:
        shape = pickles.sequence(map(pickles.count, tensor.shape))
        dtype = pickles.call("numpy.dtype", _dtype_argument(tensor.dtype))
        before, after = pickles.call_around_bytes("numpy.ndarray", shape + dtype, tensor.nbytes)
        segments += [pickles.text(tensor.name) + before, tensor, after + pickles.SETITEM]
    return [*segments, pickles.STOP]


def _dtype_argument(dtype: DType) -> bytes:
    if dtype.is_in_numpy:
        return pickles.text(headers.NUMPY_CODES[dtype])
    return pickles.reference(f"ml_dtypes.{dtype}")


FORMAT = FileFormat("pickle", (".pkl",), tuple(DType), recognise, read, lay_out)

"""A pickled dict of NumPy arrays, as AITemplate takes its weights."""

import re
from collections.abc import Sequence

from streamvit.dtypes import DType
from streamvit.formats import numpy_types, pickler, torch_objects, unpickler
from streamvit.formats.base import Contents, Data, FileFormat, Segment
from streamvit.lazy.files import File
from streamvit.lazy.storage import FileBytes
from streamvit.tensor import Tensor


def recognise(head: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05]", head) is not None


def read(file: File) -> Contents:
    root = unpickler.load(FileBytes.whole(file)).value
    return Contents(torch_objects.pickled_entries(torch_objects.Storages(file, {}), root, {}))


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    # ndarray(shape, dtype, buffer) is public and spelled alike in NumPy 1 and 2, unlike the
    # functions that NumPy's own pickles name. Over a bytearray it is writable, with no copy.
    segments: list[Segment] = [pickler.protocol(5) + pickler.EMPTY_DICT]
    for tensor in tensors:
        shape = pickler.sequence(map(pickler.count, tensor.shape))
        dtype = pickler.call("numpy.dtype", _dtype_argument(tensor.dtype))
        before, after = pickler.call_around_bytes("numpy.ndarray", shape + dtype, tensor.nbytes)
        data = Data(tensor, tensor.nbytes)
        segments += [pickler.text(tensor.name) + before, data, after + pickler.SETITEM]
    return [*segments, pickler.STOP]


def _dtype_argument(dtype: DType) -> bytes:
    if dtype.is_in_numpy:
        return pickler.text(numpy_types.CODES[dtype])
    return pickler.reference(f"ml_dtypes.{dtype}")


FORMAT = FileFormat("pickle", (".pkl",), tuple(DType), recognise, read, lay_out)

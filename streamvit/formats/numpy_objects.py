"""NumPy's arrays and scalars, in each form that its versions and pickle's protocols give them."""

from functools import partial
from math import prod
from typing import Any

from streamvit.errors import Error
from streamvit.formats import codecs, headers, numpy_types
from streamvit.formats.objects import Describe
from streamvit.formats.unpickler import Global, Instance, Payload
from streamvit.lazy.arrays import Array
from streamvit.lazy.encoded import Blob
from streamvit.lazy.files import File
from streamvit.lazy.storage import HeldBytes

# NumPy 2 moved these from numpy.core to numpy._core, so they go by their last names.
_MAKERS = {
    "_reconstruct",
    "_frombuffer",
    "ndarray",
    "scalar",
    "_reconstruct_array",
    "_mareconstruct",
}


def recognise(file: File, node: Any) -> Describe | None:
    match node:
        case Instance(Global(maker)) if maker.startswith(("numpy.", "jax.")):
            if maker.rpartition(".")[2] in _MAKERS:
                return partial(_describe, file, node)
    return None


def _describe(file: File, node: Instance, name: str) -> Array:
    maker, arguments, state = node.maker.name.rpartition(".")[2], node.arguments, node.state
    axes: Any = None
    shape: Any
    match maker, arguments, state:
        case ("_reconstruct", _, [_, shape, dtype, fortran_order, data]) | (
            "_reconstruct_array",  # JAX's wraps NumPy's.
            [_, _, [_, shape, dtype, fortran_order, data], _],
            _,
        ):
            pass
        case "_frombuffer", [data, dtype, shape, "K", tuple(axes)], _:
            fortran_order = False
        case "_frombuffer", [data, dtype, shape, "C" | "F" as order], _:
            fortran_order = order == "F"
        case "ndarray", [shape, dtype, data], _:
            fortran_order = False
        case "scalar", [dtype, data], _:
            shape, fortran_order = (), False
        case _:
            raise _unreadable(file, name)

    if not isinstance(shape, tuple):
        raise _unreadable(file, name)
    dtype, big_endian = numpy_types.parse(file, name, _spelling(dtype))
    headers.check_shape(file, name, dtype, shape)
    blob = _blob(file, name, data, prod(shape) * dtype.size)
    array = headers.dense(
        name, dtype, shape, blob, fortran_order=bool(fortran_order), big_endian=big_endian
    )
    if axes is None:
        return array
    if not all(map(headers.is_count, axes)) or sorted(axes) != list(range(len(shape))):
        raise _unreadable(file, name)
    return array.permute(axes)


def _spelling(dtype: Any) -> str | None:
    match dtype:
        case Instance(Global("numpy.dtype"), [Global(scalar), *_]):
            return scalar.removeprefix("ml_dtypes.")
        case Instance(Global("numpy.dtype"), [str(code), *_], [_, str(byte_order), *_]):
            return byte_order + code
        case Instance(Global("numpy.dtype"), [str(code), *_]):
            return code
    return None


def _blob(file: File, name: str, data: Any, size: int) -> Blob:
    match data:
        case Instance(Global("_codecs.encode"), [text, _]):
            data = text
        case Instance(Global("__builtin__.bytes"), []):
            data = ""
    match data:
        case Payload(text, is_utf8=True):
            return codecs.latin1_text(text, name, size)
        case Payload(raw):
            return raw
        case str() if max(data, default="") <= "\xff":
            return HeldBytes(file, data.encode("latin-1"))
    raise _unreadable(file, name)


def _unreadable(file: File, name: str) -> Error:
    return Error(
        f"{name!r} in {file} is an array in a form that streamvit does not read. "
        "Save it again as a plain NumPy array of numbers."
    )

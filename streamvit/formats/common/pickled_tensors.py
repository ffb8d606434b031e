"""torch's tensors and NumPy's arrays, in each form that a pickle may describe them in.

A tensor is a view of a storage that lies outside the pickle. An array has its bytes inside it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

from streamvit.errors import Error
from streamvit.formats import Entry, Share
from streamvit.formats.common import divided_tensors, headers, pickles
from streamvit.formats.common.objects import Divided, MakeArray, Scripted, find_entries
from streamvit.formats.common.pickles import Global, Instance, Payload, Persistent
from streamvit.io import compression, limits
from streamvit.io.compression import Blob
from streamvit.io.files import File, HeldBytes
from streamvit.io.workspace import Storage
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Adjusted, Array, Cast, Strided
from streamvit.tensor.boxes import c_strides, span_of
from streamvit.tensor.dtypes import BY_NAME, DType

# Newer dtypes have no storage class of their own.
_STORAGES = {
    DType.BOOL: "BoolStorage",
    DType.INT8: "CharStorage",
    DType.INT16: "ShortStorage",
    DType.INT32: "IntStorage",
    DType.INT64: "LongStorage",
    DType.UINT8: "ByteStorage",
    DType.FLOAT16: "HalfStorage",
    DType.BFLOAT16: "BFloat16Storage",
    DType.FLOAT32: "FloatStorage",
    DType.FLOAT64: "DoubleStorage",
    DType.COMPLEX64: "ComplexFloatStorage",
    DType.COMPLEX128: "ComplexDoubleStorage",
}
_DTYPES = (
    BY_NAME
    | {f"{name}storage": dtype for name, dtype in BY_NAME.items()}  # TorchScript's, for the newer.
    | {name.lower(): dtype for dtype, name in _STORAGES.items()}
    | dict.fromkeys(["untypedstorage", "qint8storage", "quint8storage"], DType.UINT8)
    | {"qint32storage": DType.INT32}
)
_MOST_ARGUMENTS = 32
_NOT_DENSE = {
    "_rebuild_qtensor": "quantized",
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_meta_tensor_no_storage": "on the meta device, with no values",
    "_rebuild_wrapper_subclass": "of a subclass that wraps other tensors",
}
# NumPy 2 moved these from numpy.core to numpy._core, so they go by their last names.
_ARRAY_MAKERS = {"_reconstruct", "_frombuffer", "ndarray", "scalar", "_mareconstruct"}
_JAX_MAKER = "_reconstruct_array"


@dataclass(frozen=True)
class Contents:
    """A file's pickle, with the storages that it refers to, by their keys."""

    file: File
    root: Any
    storages: Mapping[str, Blob] = field(default_factory=dict)
    big_endian: bool = False
    scripted: Scripted = field(default_factory=dict)

    def entries(self) -> list[Entry]:
        """List what it holds. Any pickle may mix torch's tensors with NumPy's arrays."""
        rootless = replace(self, root=None)  # Or each entry would keep all of the pickle alive.
        return find_entries(self.file, self.root, rootless._recognise, self.scripted)

    def _recognise(self, node: Any) -> MakeArray | None:
        match node:
            case Instance(Global(maker)) if maker.startswith("torch.") and "._rebuild_" in maker:
                if divided_tensors.is_divided(node):
                    return Divided(self.file, partial(self._share_of, node))
                return partial(Contents.tensor, self, node)
            case Persistent(["storage", *_]):
                return partial(_refuse, self.file, "a bare storage")
            case Instance(Global(maker)) if maker.startswith(("numpy.", "jax.")):
                if (last := maker.rpartition(".")[2]) in _ARRAY_MAKERS or last == _JAX_MAKER:
                    return partial(_numpy_array, self.file, node)
        return None

    def _share_of(self, node: Instance, name: str) -> Share:
        dtype = dtype_of(self.file, name, node.arguments[2][1])
        local = partial(self.tensor, name=name)
        return divided_tensors.share_of(self.file, name, node, dtype, local)

    def tensor(self, node: Any, name: str) -> Array:
        """Make the array of a torch tensor, through whatever wraps it."""
        for _ in range(limits.MOST_DEPTH):
            if not (isinstance(node, Instance) and isinstance(node.maker, Global)):
                break
            maker = node.maker.name.rpartition(".")[2]
            if isinstance(node.arguments, tuple | list) and len(node.arguments) > _MOST_ARGUMENTS:
                break
            match maker, node.arguments:
                case "_rebuild_parameter" | "_rebuild_parameter_with_state", [inner, *_]:
                    node = inner
                case "_rebuild_device_tensor_from_cpu_tensor", [inner, *_]:
                    node = inner
                case "_rebuild_from_type" | "_rebuild_from_type_v2", [function, _, arguments, _]:
                    node = Instance(function, arguments)
                case "_rebuild_device_tensor_from_numpy" | "_rebuild_xla_tensor", [raw, dtype, *_]:
                    return _from_numpy(self.file, name, raw, dtype_of(self.file, name, dtype))
                case "_rebuild_tensor" | "_rebuild_tensor_v2", [_, _, _, _, *rest]:
                    return self._view(name, node.arguments, None, rest[2:])
                case "_rebuild_tensor_v3", [_, _, _, _, _, _, dtype, *flags]:
                    return self._view(name, node.arguments, dtype, flags)
                case _:
                    return _refuse(self.file, _NOT_DENSE.get(maker, f"made by {maker!r}"), name)
        raise self.file.damaged(f"{name!r} is not a valid tensor")

    def _view(self, name: str, arguments: Any, own_dtype: Any, flags: Sequence[Any]) -> Array:
        file = self.file
        storage, offset, shape, strides = arguments[:4]
        match storage:
            # The oldest files have views of storages too.
            case Persistent(["storage", kind, str(key), _, _, [_, int(skipped), _]]):
                pass
            case Persistent(["storage", kind, str(key), *_]):
                skipped = 0
            case _:
                return _refuse(file, "a torch tensor that torch.save did not write", name)
        dtype = dtype_of(file, name, own_dtype or kind)
        if not (type(shape) is type(strides) is tuple and len(shape) == len(strides)):
            raise file.damaged(f"{name!r} is not a valid tensor")
        headers.check_shape(file, name, dtype, shape)
        if not all(map(headers.is_count, [offset, skipped, *strides])):
            raise file.damaged(f"{name!r} has impossible strides")
        if key not in self.storages:
            raise file.damaged(f"the data of {name!r} is missing")

        data = self.storages[key]
        offset += skipped
        if prod(shape) and (offset + span_of(shape, strides)) * dtype.size > data.size:
            raise file.damaged(f"{name!r} reaches past the {data.size:,} bytes of its data")
        stored: Storage = Adjusted(data, dtype, "swap bytes") if self.big_endian else data
        match flags:
            case [dict(pending)]:  # torch negates and conjugates lazily, and saves the intention.
                stored = Adjusted(stored, dtype, "negate") if pending.get("neg") else stored
                stored = Adjusted(stored, dtype, "conjugate") if pending.get("conj") else stored
        return Strided(stored, dtype, shape, strides, offset)


def dtype_of(file: File, name: str, reference: Any) -> DType:
    """Find the dtype that a name such as torch.cuda.FloatStorage or torch.uint16 stands for."""
    spelling = reference.name.rpartition(".")[2] if isinstance(reference, Global) else None
    if spelling is None or spelling.lower() not in _DTYPES:
        raise headers.unknown_dtype(file, name, spelling)
    return _DTYPES[spelling.lower()]


def _from_numpy(file: File, name: str, node: Any, dtype: DType) -> Array:
    """Read an XLA tensor that an older torch saved as an array, with bfloat16 as float32."""
    if not (isinstance(node, Instance) and isinstance(node.maker, Global)):
        raise _unreadable(file, name)
    array = _numpy_array(file, node, name)
    if (array.dtype, dtype) == (DType.FLOAT32, DType.BFLOAT16):
        return Cast(array, dtype)
    if array.dtype != dtype:
        return _refuse(file, f"a {dtype} tensor that is stored as {array.dtype}", name)
    return array


def _refuse(file: File, what: str, name: str) -> Array:
    raise Error(
        f"{name!r} in {file} is {what}, which streamvit does not read. "
        "Save it again with torch.save, as a dense tensor."
    )


def pickled(tensor: Tensor, key: str) -> bytes:
    """Pickle a tensor that has the storage `key` to itself."""
    if tensor.dtype in _STORAGES:
        version, storage, length, dtype = 2, _STORAGES[tensor.dtype], prod(tensor.shape), b""
    else:
        version, storage, length = 3, "storage.UntypedStorage", tensor.nbytes
        dtype = pickles.reference(f"torch.{tensor.dtype}")
    return pickles.call(
        f"torch._utils._rebuild_tensor_v{version}",
        pickles.persistent(
            pickles.text("storage"),
            pickles.reference(f"torch.{storage}"),
            pickles.text(key),
            pickles.text("cpu"),
            pickles.count(length),
        ),
        pickles.count(0),
        pickles.sequence(map(pickles.count, tensor.shape)),
        pickles.sequence(map(pickles.count, c_strides(tensor.shape))),
        pickles.FALSE,  # requires_grad
        pickles.call("collections.OrderedDict"),  # backward hooks
        dtype,
    )


def _numpy_array(file: File, node: Instance, name: str) -> Array:
    maker, arguments, state = node.maker.name.rpartition(".")[2], node.arguments, node.state
    axes: Any = None
    shape: Any
    match maker, arguments, state:
        case "_reconstruct", _, [_, shape, dtype, fortran_order, data]:
            pass
        case "_reconstruct_array", [_, _, [_, shape, dtype, fortran_order, data], _], _:
            pass  # JAX's wraps NumPy's.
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
    dtype, big_endian = headers.numpy_dtype(file, name, _spelling(dtype))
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
            return compression.latin1_text(text, name, size)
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

"""torch's zip format: a pickle that describes the tensors, and a member for each one's data."""

from collections.abc import Sequence
from math import prod

from streamvit.dtypes import DType
from streamvit.formats import pickles, zip
from streamvit.formats.base import Format, Segment
from streamvit.lazy.boxes import c_strides
from streamvit.tensor import Tensor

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


def lay_out(tensors: Sequence[Tensor]) -> list[Segment]:
    state = pickles.dictionary(
        (tensor.name, _pickled(tensor, str(key))) for key, tensor in enumerate(tensors)
    )
    # No .format_version: with one, torch may predict offsets from its own writer's layout.
    return zip.lay_out(
        [
            zip.Member("archive/data.pkl", pickles.document(state)),
            zip.Member("archive/byteorder", b"little"),
            *(zip.Member(f"archive/data/{key}", tensor=each) for key, each in enumerate(tensors)),
            zip.Member("archive/version", b"3\n"),
        ]
    )


def _pickled(tensor: Tensor, key: str) -> bytes:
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


FORMAT = Format(
    "torch", (".bin", ".pth", ".pt"), tuple(DType), lay_out, None, shard_stem="pytorch_model"
)

"""Load outputs in the real frameworks, and hand their bits over as NumPy arrays."""

from pathlib import Path

import ml_dtypes
import numpy as np
import torch

TORCH_FORMS = ["zip", "legacy", "protocol 5"]


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def from_torch(tensor):
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    raw = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    data = raw.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return np.frombuffer(data, dtype).reshape(tuple(tensor.shape))


def to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    raw = np.require(array, requirements="CW").reshape(-1).view(np.uint8)
    return torch.from_numpy(raw).view(dtype).reshape(array.shape)


def arrays(state):
    return {name: from_torch(tensor) for name, tensor in state.items()}


def torch_saved(form, value):
    options = {"_use_new_zipfile_serialization": form == "zip"}
    torch.save(value, "in.pt", pickle_protocol=5 if "5" in form else 2, **options)
    return Path("in.pt")


def load_in_torch(path, **options):
    loaded = torch.load(path, weights_only=True, **options)
    return {name: from_torch(tensor) for name, tensor in loaded.items()}


def load_in_mindspore(path):
    import mindspore

    arrays = {}
    for name, parameter in mindspore.load_checkpoint(str(path)).items():
        # asnumpy() fails on bfloat16 under NumPy 2.
        dtype = numpy_dtype(str(parameter.dtype).lower())
        data = parameter.get_bytes() if parameter.size else b""
        arrays[name] = np.frombuffer(data, dtype).reshape(parameter.shape)
    return arrays

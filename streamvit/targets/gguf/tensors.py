"""The cast for llama.cpp: the tensors that it wants, each in a type that it can run."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs.gguf import Keys, language, rope
from streamvit.dialects.fit import Fit
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.tensor import Tensor, in_memory
from streamvit.tensor.arrays import recast
from streamvit.tensor.dtypes import CASTABLE, DType

_PATCH = "v.patch_embd.weight"
# llama.cpp aborts, or computes nonsense, unless these matrices are float32. Its
# src/llama-quant.cpp leaves a language model's positions alone too.
_IN_FLOAT32 = ("ffn_gate_inp.", "v.patch_embd.", "position_embd.", "mm.input_projection.")


def is_of_tower(tensor: Tensor) -> bool:
    return tensor.name.startswith(("v.", "mm."))


def takes_quantized(tensor: Tensor) -> bool:
    return _is_matrix(tensor) and not is_of_tower(tensor)


def cast(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Settle the model's keys, and give each tensor its type of float."""
    fit = checkpoint.fit
    assert fit  # There is a target.
    if fit.model.absent:
        raise Error("A GGUF needs the whole model. For its text alone, use --part language.")
    keys = language.keys_of(fit.model, fit.table)
    tensors = _stored(checkpoint.translated, fit, keys, options.dtype_for(checkpoint.target))
    return replace(checkpoint, translated=tensors, settings=keys)


def _stored(
    tensors: Iterable[Tensor], fit: Fit, keys: Keys, dtype: DType | None
) -> Iterator[Tensor]:
    tensors = (each for tensor in tensors for each in _cut_along_time(tensor))
    dtypes = {header.origin: header.dtype for header in fit.model.headers.values()}
    yield from (_in_float(each, dtype or dtypes.get(each.origin)) for each in tensors)
    for name in (each for each in rope.TENSORS if each in keys):
        array = in_memory.held(np.array(keys[name], np.float32))
        yield Tensor(name, array, (), generated="the rotary scaling, as llama.cpp takes it")


def _cut_along_time(tensor: Tensor) -> list[Tensor]:
    """Cut Qwen's patch kernel into its two frames, since GGUF has no fifth axis."""
    if tensor.name != _PATCH or len(tensor.shape) < 5:
        return [tensor]
    return [tensor[:, :, 0], replace(tensor[:, :, -1], name=f"{_PATCH}.1")]


def _in_float(tensor: Tensor, dtype: DType | None) -> Tensor:
    if tensor.dtype not in CASTABLE:
        raise Error(f"{tensor.origin!r} is {tensor.dtype}, where llama.cpp needs floats.")
    if not _is_matrix(tensor) or dtype not in (DType.FLOAT16, DType.BFLOAT16):
        dtype = DType.FLOAT32
    return replace(tensor, array=recast(tensor.array, dtype))


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) > 1 and not any(each in tensor.name for each in _IN_FLOAT32)

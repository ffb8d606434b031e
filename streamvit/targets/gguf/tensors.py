"""The last stage for llama.cpp: the tensors that it wants, each in a type that it can run."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs.gguf import Keys, language, rope
from streamvit.dialects.fit import Fit
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models.model import within
from streamvit.options import Options
from streamvit.quantization.ggml import blocks
from streamvit.quantization.ggml.library import find_library, how_to_get
from streamvit.quantization.ggml.mixes import MIXES, type_of
from streamvit.tensor import Tensor, finite, in_memory
from streamvit.tensor.arrays import recast
from streamvit.tensor.block_types import BLOCK_TYPES
from streamvit.tensor.dtypes import CASTABLE, DType

_HEAD, _EMBEDDING, _PATCH = "output.weight", "token_embd.weight", "v.patch_embd.weight"
# llama.cpp aborts, or computes nonsense, unless these matrices are float32.
_IN_FLOAT32 = ("ffn_gate_inp.", "v.patch_embd.", "v.position_embd.", "mm.input_projection.")


def is_of_tower(tensor: Tensor) -> bool:
    return tensor.name.startswith(("v.", "mm."))


def finish(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Settle the model's keys, and give each tensor its type."""
    fit = checkpoint.fit
    assert fit  # There is a target.
    if fit.model.absent:
        raise Error("A GGUF needs the whole model. For its text alone, use --part language.")
    keys = language.keys_of(fit.model, fit.table)
    tensors = _stored(checkpoint.translated, fit, keys, options, ledger)
    return replace(checkpoint, translated=tensors, settings=keys)


def _stored(
    tensors: Iterable[Tensor], fit: Fit, keys: Keys, options: Options, ledger: Ledger
) -> Iterator[Tensor]:
    model, scope = fit.model, fit.model.family.stack
    facts = within(scope, {**fit.table.facts, **model.facts})
    tensors = (each for tensor in tensors for each in _cut_along_time(tensor))
    dtypes = {header.origin: header.dtype for header in model.headers.values()}
    floats = (_in_float(each, options.dtype or dtypes.get(each.origin)) for each in tensors)
    yield from _quantized(floats, _EMBEDDING if fit.is_tied else _HEAD, facts, options, ledger)
    for name in (each for each in rope.TENSORS if each in keys):
        array = in_memory.held(np.array(keys[name], np.float32))
        yield Tensor(name, array, (), generated="the rotary scaling, as llama.cpp takes it")


def _cut_along_time(tensor: Tensor) -> list[Tensor]:
    """Qwen's patches span two frames, and GGUF has no fifth axis."""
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


def _quantized(
    tensors: Iterable[Tensor], head: str, facts: dict[str, object], options: Options, ledger: Ledger
) -> Iterator[Tensor]:
    if not options.quantize:
        yield from tensors
        return
    mix, library = MIXES[options.quantize], cache(lambda: find_library(options.ggml))
    if mix.usual not in blocks.OWN_TYPES and not library():
        raise Error(f"--quantize {options.quantize} needs llama.cpp's library. {how_to_get()}")
    for tensor in tensors:
        if is_of_tower(tensor) or not _is_matrix(tensor):
            yield finite.checked(tensor)
            continue
        type = type_of(tensor.name, tensor.shape[-1], mix, facts, is_head=tensor.name == head)
        if type is None:
            ledger.note("Matrices whose rows are no multiple of 32 values become float16.")
            yield finite.checked(replace(tensor, array=recast(tensor.array, DType.FLOAT16)))
        elif type.name in blocks.OWN_TYPES:
            yield blocks.quantized(tensor, type, None)
        elif library():
            yield blocks.quantized(tensor, type, library())
        else:
            ledger.note(
                f"{tensor.name} is q8_0, as llama.cpp's library was not found. With that, it would "
                f"be {type.name}, which is smaller. {how_to_get()}"
            )
            yield blocks.quantized(tensor, BLOCK_TYPES["q8_0"], None)

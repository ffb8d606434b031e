"""The block types of llama.cpp, which a GGUF holds. Each of its mixes is a scheme to write."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

from streamvit.errors import Error, UsageError
from streamvit.models.model import within
from streamvit.quantization import Job, Layer, Scheme, finite
from streamvit.quantization.ggml import blocks
from streamvit.quantization.ggml.library import find_library, how_to_get
from streamvit.quantization.ggml.mixes import MIXES, type_of
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, recast
from streamvit.tensor.block_types import BLOCK_TYPES
from streamvit.tensor.dtypes import DType

_HEAD, _EMBEDDING = "output.weight", "token_embd.weight"
_UNWRITTEN = re.compile(r"q2_k(_s)?|q3_k(_[sml])?|q[45]_1|iq[1-4]_(x*s|m|nl)|tq[12]_0")


def _dequantize(layer: Layer) -> Array:
    layer.used.append(tensor := layer.tensors[layer.name])
    return blocks.dequantized(tensor).array


def _quantize(name: str, tensors: Iterable[Tensor], job: Job) -> Iterator[Tensor]:
    mix, fit, library = MIXES[name], job.checkpoint.fit, cache(lambda: find_library(job.ggml))
    if mix.usual not in blocks.OWN_TYPES and not library():
        raise Error(f"--quantize {name} needs llama.cpp's library. {how_to_get()}")
    assert fit  # There is a target.
    facts = within(fit.model.family.stack, {**fit.table.facts, **fit.model.facts})
    head = _EMBEDDING if fit.is_tied else _HEAD
    for tensor in tensors:
        if not job.wants(tensor):
            yield finite.checked(tensor)
            continue
        type = type_of(tensor.name, tensor.shape[-1], mix, facts, is_head=tensor.name == head)
        if type is None:
            job.ledger.note("Matrices whose rows are no multiple of 32 values become float16.")
            yield finite.checked(replace(tensor, array=recast(tensor.array, DType.FLOAT16)))
        elif type.name in blocks.OWN_TYPES:
            yield blocks.quantized(tensor, type, None)
        elif library():
            yield blocks.quantized(tensor, type, library())
        else:
            job.ledger.note(
                f"{tensor.name} is q8_0, as llama.cpp's library was not found. With that, it would "
                f"be {type.name}, which is smaller. {how_to_get()}"
            )
            yield blocks.quantized(tensor, BLOCK_TYPES["q8_0"], None)


def _written_as(name: str) -> Scheme:
    usual = BLOCK_TYPES[MIXES[name].usual]
    return replace(
        SCHEME,
        quantize=partial(_quantize, name),
        config=lambda tensors: {"general.file_type": MIXES[name].file_type},
        bits=8 * usual.size // usual.values,  # A block's scales take less than a bit a value.
    )


def refuse_unwritten(flag: str, name: str) -> None:
    """Refuse a type that only llama-quantize writes, and say how to get it from there."""
    if _UNWRITTEN.fullmatch(name):
        raise UsageError(
            f"streamvit does not write {name}. Leave {flag} out, and give that GGUF to "
            f"llama-quantize with the type {name.upper()}. Or choose among {', '.join(MIXES)}."
        )


SCHEME = Scheme("GGUF", lambda name, type: name if type else None, _dequantize)
WRITTEN = {name: _written_as(name) for name in MIXES}

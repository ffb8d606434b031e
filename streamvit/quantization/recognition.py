"""Recognise quantized weights and adapters, and refuse the conversions that would spoil them.

Both store one layer as several tensors that mean nothing apart, and that no dialect has rules for.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from streamvit.checkpoint.adapter_names import ADAPTERS, layer_and_member
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import CASTABLE, DType

# The tensors of a layer, by what their names add to the layer's. The first to match decides.
_METHODS = {
    "bitsandbytes 4-bit": re.compile(r"weight\.(quant_state\.\w+|absmax)"),
    "bitsandbytes 8-bit": re.compile("SCB"),
    "GPTQ": re.compile("g_idx"),
    "AWQ or GPTQ": re.compile("qweight"),
    "compressed-tensors": re.compile("weight_packed"),
    "HQQ": re.compile("W_q"),
}
_WEIGHT = re.compile(r".*(weight|weight\._data|kernel|qvalue|codes|_blocks)")
_SCALE = re.compile(r".*(?<!logit_)scale.*")
_Parts = Mapping[str, Tensor]


@dataclass(frozen=True)
class Layer:
    what: str  # Completes "The source holds ...".
    is_adapter: bool
    tensors: Sequence[Tensor]  # All but the bias, which is an ordinary one.


def describe(tensors: Collection[Tensor]) -> str | None:
    """Such as "quantized weights (GPTQ)" or "a LoRA adapter". None for ordinary weights."""
    if types := sorted({tensor.blocks.name for tensor in tensors if tensor.blocks}):
        return f"quantized weights (GGUF's {', '.join(types)})"
    return " and ".join(sorted({layer.what for layer in find_layers(tensors)})) or None


def find_layers(
    tensors: Collection[Tensor], read_config: Callable[[], Mapping[str, Any]] = dict
) -> list[Layer]:
    """The config is read only for a layer that looks quantized: it may be about another part."""
    named = (_layer_and_part(tensor) for tensor in tensors)
    telling = {layer for layer, part, each in named if _is_telling(part) or _is_packed(part, each)}
    layers: dict[str, dict[str, Tensor]] = {}
    for layer, part, tensor in map(_layer_and_part, tensors if telling else ()):
        if layer in telling and not part.endswith("bias"):
            layers.setdefault(layer, {})[part] = tensor

    found = []
    for parts in layers.values():
        if method := _method(parts, read_config):
            found.append(Layer(f"quantized weights ({method})", False, [*parts.values()]))
        if adapter := _first_match(ADAPTERS, parts):
            found.append(Layer(adapter, True, [*parts.values()]))
    return found


def _layer_and_part(tensor: Tensor) -> tuple[str, str, Tensor]:
    return *layer_and_member(tensor.name), tensor


@lru_cache(maxsize=1024)
def _is_telling(part: str) -> bool:
    return any(each.fullmatch(part) for each in (*_METHODS.values(), *ADAPTERS.values()))


def _first_match(patterns: Mapping[str, re.Pattern[str]], parts: _Parts) -> str | None:
    return next((key for key, each in patterns.items() if any(map(each.fullmatch, parts))), None)


def _method(parts: _Parts, read_config: Callable[[], Mapping[str, Any]]) -> str | None:
    method = _first_match(_METHODS, parts)
    packed = next((name for name, tensor in parts.items() if _is_packed(name, tensor)), None)
    if not method and packed and any(map(_SCALE.fullmatch, parts.keys() - {packed})):
        method = "scaled float8" if parts[packed].dtype.is_float8 else "scaled integers"
    stated = _stated_method(read_config()) if method or packed else None
    return f"{method}; config.json says {stated}" if method and stated else method or stated


def _is_packed(name: str, tensor: Tensor) -> bool:
    is_integer_weight = "int" in tensor.dtype and _WEIGHT.fullmatch(name) is not None
    return len(tensor.shape) > 1 and (tensor.dtype.is_float8 or is_integer_weight)


def _stated_method(config: Mapping[str, Any]) -> str | None:
    for part in (config, *config.values()):
        if isinstance(part, dict) and isinstance(stated := part.get("quantization_config"), dict):
            method = str(stated.get("quant_method"))
            return method if re.fullmatch(r"(?!None)[\w-]{1,40}", method) else "quantization_config"
    return None


def check_cast(layers: Sequence[Layer], dtype: DType, ledger: Ledger) -> None:
    """An adapter is ordinary floats, but a scale's dtype is part of its method."""
    quantized = [layer for layer in layers if not layer.is_adapter]
    for layer in quantized:
        for tensor in layer.tensors:
            if tensor.dtype.is_float8 or (tensor.dtype in CASTABLE and tensor.dtype is not dtype):
                raise Error(
                    f"The source holds {layer.what}. --dtype does not dequantize them, and would "
                    f"spoil {tensor.origin!r}, which must stay {tensor.dtype}. Add --dequantize, "
                    "leave --dtype out, or take a part that is not quantized with --only."
                )
    if quantized:
        ledger.note(f"--dtype leaves the {quantized[0].what} as they are.")


@contextmanager
def explaining_misfit(layers: Sequence[Layer]) -> Iterator[None]:
    """To a dialect, such layers are unknown and missing tensors. Give the real cause instead."""
    try:
        yield
    except Error as error:
        if layers:
            raise _target_error(layers[0]) from error
        raise


def guard(tensors: Iterable[Tensor], layers: Sequence[Layer]) -> Iterator[Tensor]:
    """The stage after a target's, which may leave a layer as it is or drop all of it, no more."""
    used, places = set[str](), set()
    with explaining_misfit(layers):
        for tensor in tensors:
            if layers:
                used.update(tensor.origins)
                places.add((tensor.name, tensor.origins, tensor.shape))
            yield tensor
    for layer in layers:
        is_dropped = used.isdisjoint(tensor.origin for tensor in layer.tensors)
        is_kept = all((each.name, each.origins, each.shape) in places for each in layer.tensors)
        if not (is_dropped or is_kept):
            raise _target_error(layer)


def _target_error(layer: Layer) -> Error:
    remedy = (
        "Merge the adapter by naming its base as the source, and it with --lora"
        if layer.is_adapter
        else "Add --dequantize, take a part that is not quantized with --only"
    )
    return Error(
        f"The source holds {layer.what}, such as {layer.tensors[0].origin!r}, which --target would "
        f"spoil. {remedy}, or leave --target out to convert it with its names unchanged."
    )

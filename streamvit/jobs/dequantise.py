"""Give a quantised source floats for weights, and the config of such a model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamvit.checkpoint import quantisation
from streamvit.checkpoint.quantisers import QUANTISERS, Parts, Quantiser, Settings
from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.checkpoint.source import Source
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.dtypes import DType, commonest_float
from streamvit.tensor.ggml import blocks

_KEYS = ("quantization_config", "compression_config", "quantization")  # The last is MLX's.
# Older releases have their settings in a file of their own.
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OF_ACTIVATIONS = re.compile(
    r"(.*\.)?((input|output|activation|kv|[qkv])_(global_)?(scale(_ub)?|zero_point))"
)
_STRAY = re.compile(r".*(\.scales|_scale_inv|weight_scale\w*|weight_g_idx|pre_quant_scale)")
# These keep a layer as [in, out], and a quantiser puts one of [out, in] in its place.
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")
_REMEDY = "Dequantise it with the tool that made it, or leave --dequantize out."


def dequantise(sources: Sequence[Source], dtype: DType | None, ledger: Ledger) -> list[Source]:
    """Each weight is rounded once, to `dtype` or else to that of the tensors that are floats."""
    results = [_dequantised(each, dtype, ledger) for each in sources]
    if not any(results):
        ledger.warn(f"--dequantize does nothing, since {sources[0].name} has no quantised weights.")
    return [result or source for result, source in zip(results, sources, strict=True)]


def _dequantised(source: Source, dtype: DType | None, ledger: Ledger) -> Source | None:
    """None if it is not quantised."""
    settings = _settings(source.side_files)
    stored = {tensor.name: tensor for tensor in source.tensors}
    restored = {name: blocks.dequantised(each) for name, each in stored.items() if each.blocks}
    used = set(restored)
    for scheme in _quantiser(source, settings).schemes:
        for stem in (each for each in map(scheme.stem_of, stored) if each is not None):
            parts = Parts(stem, stored)
            name = stem + scheme.ending
            array = _as_in_floats(name, scheme.restore(parts, settings), source.side_files.config)
            codes, *others = parts.used
            weight = codes.altered(array, f"dequantised from {scheme.name}")
            restored[codes.name] = replace(weight, name=name)
            ledger.merge(others, codes)
            used.update(each.name for each in parts.used)

    plain = {name: each for name, each in stored.items() if name not in used}
    if restored or settings:
        for name in [*filter(_OF_ACTIVATIONS.fullmatch, plain)]:
            ledger.drop(plain.pop(name), "it is for quantising activations")
            ledger.note("The output computes in floats, so the scales of activations are dropped.")
    _check_nothing_is_left(source, plain, restored)
    if not (restored or settings):
        return None

    dtype = dtype or commonest_float(tensor.dtype for tensor in plain.values())
    floats = {
        key: replace(each, array=as_type(each.array, dtype)) for key, each in restored.items()
    }
    after = plain | floats
    names = [*_FILES, "quantization_config.json"]
    side = source.side_files.edited(_without_settings).without(names, "the output has floats")
    return replace(
        source, tensors=[after[each] for each in stored if each in after], side_files=side
    )


def _as_in_floats(name: str, array: Array, config: Config) -> Array:
    is_conv1d = config.get("model_type") in _WITH_CONV1D and _CONV1D.fullmatch(name)
    return array.permute((1, 0)) if is_conv1d and len(array.shape) == 2 else array


def _settings(side: SideFiles) -> Settings:
    nodes = [node for node in (side.config, *side.config.values()) if isinstance(node, dict)]
    stated = [node[key] for node in nodes for key in _KEYS if isinstance(node.get(key), dict)]
    if any(each != stated[0] for each in stated):
        raise Error(f"The parts of {side.config_path} are quantised in different ways. {_REMEDY}")
    settings = stated[0] if stated else {}
    for name, method in _FILES.items():
        if name in side.entries:
            settings = {"quant_method": method, **side.document(name), **settings}
    return settings


def _quantiser(source: Source, settings: Settings) -> Quantiser:
    unnamed = "mlx" if {"bits", "group_size"} <= settings.keys() else ""
    method = str(settings.get("quant_method") or unnamed).lower()
    if method not in QUANTISERS:
        known = ", ".join(filter(None, QUANTISERS))
        raise Error(
            f"{source.name} has the quant_method {method!r:.60}, and streamvit knows {known}. "
            + _REMEDY
        )
    quantiser = QUANTISERS[method]
    for key, value in _leaves(settings):
        if value and key in quantiser.forms and str(value).lower() not in quantiser.forms[key]:
            raise Error(
                f"{source.name} is {method} with {key}={value!r:.60}, which streamvit cannot "
                f"dequantise. {_REMEDY}"
            )
    return quantiser


def _leaves(node: Any) -> Iterator[tuple[str, Any]]:
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield str(key), value
        if isinstance(value, dict | list):
            yield from _leaves(value)


def _check_nothing_is_left(
    source: Source, plain: Mapping[str, Tensor], restored: Mapping[str, Tensor]
) -> None:
    """The config will say that all is floats, and a loader would pass over a scale in silence."""
    layers = quantisation.find_layers(plain.values(), lambda: source.side_files.config)
    if layer := next((each for each in layers if not each.is_adapter), None):
        raise Error(
            f"{source.name} holds {layer.what}, such as {layer.tensors[0].name!r}, which streamvit "
            "cannot dequantise. GPTQ, AWQ and compressed-tensors need the model's config, which "
            "--config can give. For any other, use the tool that made it."
        )
    weights = {each.name for each in restored.values()}
    modules = {name.removesuffix("weight") for name in weights if name.endswith(".weight")}

    def is_stray(name: str) -> bool:
        module, dot, last = name.rpartition(".")
        is_inside = (module + dot in modules and last != "bias") or module in weights
        return plain[name].dtype.is_float8 or (
            bool(restored) and bool(is_inside or _STRAY.fullmatch(name))
        )

    if stray := listing(filter(is_stray, plain), 3):
        raise Error(f"streamvit does not know how {stray} of {source.name} is applied. {_REMEDY}")


def _without_settings(config: Config) -> Config:
    return {
        key: _without_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*_KEYS, "_pre_quantization_dtype")
    }

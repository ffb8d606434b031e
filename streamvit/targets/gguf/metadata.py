"""A GGUF's keys: those that the model and its files give, and those carried from a source GGUF."""

from collections.abc import Mapping, Sequence

import numpy as np

from streamvit.checkpoint import pooling
from streamvit.checkpoint.side_files import SideFiles
from streamvit.dialects.configs import Config, behaviour
from streamvit.dialects.configs.gguf import ARCHITECTURE, Keys, architecture_named, language, rope
from streamvit.dialects.fit import Fit
from streamvit.formats.gguf import Items, Metadata, Value
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.quantization import Scheme
from streamvit.targets.gguf import tower, vocabulary
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType, commonest_float
from streamvit.tokenizer import generation

_FILE_TYPE = "general.file_type"
_FILE_TYPES = {DType.FLOAT32: 0, DType.FLOAT16: 1, DType.BFLOAT16: 32}
_QUANTIZATION_VERSION = 2
_EXPERTS_IN_ANY_BUILD = 512


def of_tower(tensors: Sequence[Tensor], fit: Fit, ledger: Ledger) -> Metadata:
    return _stored(tower.keys_of(fit, ledger), tensors, None)


def of_language(
    settings: Config,
    tensors: Sequence[Tensor],
    side: SideFiles,
    fit: Fit,
    options: Options,
    ledger: Ledger,
) -> Metadata:
    """Add to the model's own keys those of its tokenizer, its storage and a source GGUF."""
    facts, scope = fit.model.facts, fit.model.family.stack
    keys = dict(settings)
    architecture = keys[ARCHITECTURE]
    window, context = facts.get(f"{scope}window"), f"{architecture}.context_length"
    # llama.cpp has run a source GGUF without the window too, so that stays as it is.
    if window and side.config_path and not architecture_named(architecture).get("has_window"):
        keys[context] = min(window, keys[context])
        ledger.note(behaviour.cut_to_window(keys[context], "llama.cpp", ledger))
    if facts.get(f"{scope}experts", 0) > _EXPERTS_IN_ANY_BUILD:
        ledger.warn(
            f"llama.cpp b9222 takes {_EXPERTS_IN_ANY_BUILD} experts at most. For this model, use "
            "a recent build."
        )
    pooling_key = f"{architecture}.{pooling.KEY}"
    if kind := pooling.type_for_gguf(side, ledger):
        keys[pooling_key] = kind
    embeds = pooling.MODULES in side.entries or bool(side.metadata.get(pooling_key))

    own = {**_stored(keys, tensors, options.scheme), **generation.sampling_keys(side)}
    own |= vocabulary.keys_of(side, facts[f"{scope}vocabulary"], ledger, embeds=embeds)
    return _with_carried(own, side, _outdated(own, side, options), ledger)


def _stored(keys: Keys, tensors: Sequence[Tensor], scheme: Scheme | None) -> Metadata:
    """Give the keys GGUF's types, and add those that say how the tensors are stored."""
    floats = commonest_float(tensor.dtype for tensor in tensors if len(tensor.shape) > 1)
    metadata = {key: _typed(value) for key, value in keys.items() if key not in rope.TENSORS}
    metadata.setdefault("general.type", "model")
    return metadata | {
        **(scheme.config(tensors) if scheme else {_FILE_TYPE: _FILE_TYPES[floats]}),
        "general.quantization_version": _QUANTIZATION_VERSION,
    }


def _typed(value: Value | list[float]) -> Value:
    if isinstance(value, list):
        return Items.of_numbers(np.array(value, "i4" if isinstance(value[0], int) else "f4"))
    return value


def _outdated(own: Metadata, side: SideFiles, options: Options) -> Mapping[str, str]:
    """List the keys of a source GGUF that this conversion makes untrue, each with the reason.

    One that ends in a dot stands for all that start with it.
    """
    old = side.metadata.get(ARCHITECTURE)
    found = dict.fromkeys(["split.", "general.alignment"], "the output is laid out anew")
    found["tokenizer."] = "the tokenizer comes from other files"  # Or else `own` has these keys.
    if options.lora or options.quantize or own[_FILE_TYPE] != side.metadata.get(_FILE_TYPE):
        of_weights = ["quantize.", "general.quantized_by", "general.uuid"]
        found |= dict.fromkeys(of_weights, "it describes the source's own weights")
    if side.config_path:
        of_config = (f"{old}.{key}" for key in language.keys_of_a_config(old))
        found |= dict.fromkeys(of_config, f"{side.config_path} does not have it")
    if old != own[ARCHITECTURE]:
        found[f"{old}."] = "the output has another architecture"
    return found


def _with_carried(
    own: Metadata, side: SideFiles, outdated: Mapping[str, str], ledger: Ledger
) -> Metadata:
    carried = {}
    for key, value in side.metadata.items():
        if key in own:
            may_change = side.entries or not key.startswith("tokenizer.")
            if may_change and own[key] is not value and own[key] != value:
                ledger.omit("key", key, "the conversion gives it another value")
        elif reason := outdated.get(key) or outdated.get(f"{key.partition('.')[0]}."):
            ledger.omit("key", key, reason)
        else:
            carried[key] = value
    return {**own, **carried}

"""A config's rope settings: their two spellings, and what their scalings come to.

transformers 5 saves `rope_parameters`. Version 4, and the libraries that follow it, read
`rope_theta` and `rope_scaling`, and silently take their defaults where those are absent.
"""

from math import log, sqrt, tau
from typing import Any

import numpy as np

from streamvit.dialects.configs import Config, model_types, positive, section
from streamvit.dialects.configs.template import overlaid

ORIGINAL = "original_max_position_embeddings"
TRADITIONAL = "rope_traditional"  # A field of MLX's, which only these types follow:
_MAY_BE_TRADITIONAL = ("llama", "mistral", "qwen2", "mixtral", "gemma2", "phi3")
_TABLES = ("rope_parameters", "rope_scaling")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def in_both_spellings(config: Config) -> Config:
    """State the rope settings in both spellings. What transformers 5 reads prevails."""
    nodes = model_types.nodes_of(config).items()
    fields = {(*path, key): each for path, node in nodes for key, each in _both(node).items()}
    return overlaid(config, fields)


def kind_of(scaling: Config) -> Any:
    """Get the type of a rope scaling, or None for no scaling."""
    kind = scaling.get("rope_type", scaling.get("type"))
    return None if kind == "default" else kind


def original_context(fields: Config, context: int) -> int:
    """Get the context from before the scaling. Only for LongRoPE does the outer field prevail."""
    scaling = section(fields, "rope_scaling")
    first, second = (fields, scaling) if kind_of(scaling) == "longrope" else (scaling, fields)
    return positive(first if first.get(ORIGINAL) else second, ORIGINAL, int, context)


def long_strength(scaling: Config, original: int, context: int) -> float:
    """Compute LongRoPE's attention factor, as transformers' modeling_rope_utils.py does."""
    factor = positive(scaling, "factor", float, context / original)
    usual = sqrt(1 + log(factor) / log(max(original, 2))) if factor > 1 else 1
    return positive(scaling, "attention_factor", float, usual)


def llama3_scaling(factor: float, original: int) -> Config:
    """Make Llama 3's scaling, with the bounds that all of Meta's releases have."""
    bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "factor": factor, **bounds, ORIGINAL: original}


def llama3_divisors(scaling: Config, original: int, base: float, width: int) -> list[float]:
    """Compute what Llama 3's scaling divides each frequency by, for `width` rotating values."""
    names = ("factor", "low_freq_factor", "high_freq_factor")
    factor, low, high = (positive(scaling, name, float) for name in names)
    turns = original / tau * base ** -(np.arange(0, width, 2) / width)
    kept = np.interp(turns, [low, high], [0, 1])
    return [float(each) for each in 1 / ((1 - kept) / factor + kept)]


def interleaved_share(config: Config) -> float | None:
    """Get the share of each head in which `rope_traditional` pairs neighbouring rows, if any."""
    is_followed = model_types.type_of(config) in _MAY_BE_TRADITIONAL
    is_followed &= kind_of(section(config, "rope_scaling")) != "longrope"
    if is_followed and config.get(TRADITIONAL):
        return positive(config, "partial_rotary_factor", float, 1)
    return None


def _both(config: Config) -> dict[str, Any]:
    if not all(isinstance(config.get(key), dict | None) for key in _TABLES):
        return {}  # A model's own code may give these names another meaning.
    newer = section(config, "rope_parameters")
    defaults = model_types.definition_of(config).get("defaults", {})
    if isinstance(local := newer.get("sliding_attention"), dict):  # A base for each kind of block.
        if "rope_local_base_freq" not in defaults:
            return {}
        older = _older(section(newer, "full_attention"))
        return older | {"rope_local_base_freq": local.get("rope_theta")}

    parameters = dict(section(config, "rope_scaling") or newer)
    for key in _NOT_SCALING:
        if config.get(key) is not None:
            parameters.setdefault(key, config[key])
    if "rope_theta" not in parameters:
        return {}
    # The newer spelling is another for some types, so only a known one gets it.
    if not newer and not ("vocab_size" in defaults and "rope_local_base_freq" not in defaults):
        return {}
    kind = kind_of(parameters) or "default"
    return _older(parameters) | {"rope_parameters": {"rope_type": kind, **parameters}}


def _older(parameters: Config) -> dict[str, Any]:
    fields = {key: parameters[key] for key in _NOT_SCALING if key in parameters}
    scaling = {key: each for key, each in parameters.items() if key not in _NOT_SCALING}
    if kind_of(scaling) or "mrope_section" in scaling:
        fields["rope_scaling"] = scaling
    return fields

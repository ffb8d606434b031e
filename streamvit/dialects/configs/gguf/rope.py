"""Rotary scaling as llama.cpp has it: in keys, or as a tensor with a divisor for each frequency."""

from math import log, sqrt, tau

import numpy as np

from streamvit.dialects.configs import Config, as_positive, positive, rope, section
from streamvit.dialects.configs.gguf import Keys, refuse
from streamvit.errors import ConfigError, Error

TENSORS = FREQUENCIES, LONG, _SHORT = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
_ORIGINAL = "original_max_position_embeddings"
_TYPE, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_CONTEXT, STRENGTH = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
# llama.cpp's YaRN has just these.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_YARN_LACKS = ("attention_factor", "mscale", "mscale_all_dim")


def keys_of(fields: Config, base: float, context: int, width: int) -> Keys:
    """`width` is that of the part of a head that rotates."""
    scaling = section(fields, "rope_scaling")
    original = positive(scaling if scaling.get(_ORIGINAL) else fields, _ORIGINAL, int, context)
    match rope.kind_of(scaling):
        case "linear":
            return {_TYPE: "linear", _FACTOR: positive(scaling, "factor", float)}
        case "yarn":
            for key, usual in (_YARN | dict.fromkeys(_YARN_LACKS)).items():
                if scaling.get(key) not in (None, usual):
                    refuse(f"YaRN {key}", scaling[key])
            factor = positive(scaling, "factor", float, context / original)
            return {_TYPE: "yarn", _FACTOR: factor, _CONTEXT: original}
        case "llama3":
            names = ("factor", "low_freq_factor", "high_freq_factor")
            factor, low, high = (positive(scaling, name, float) for name in names)
            return {FREQUENCIES: _divisors(base, width, original, factor, low, high)}
        case "longrope":
            original = positive(fields, _ORIGINAL, int, original)
            factor = positive(scaling, "factor", float, context / original)
            usual = sqrt(1 + log(factor) / log(max(original, 2))) if factor > 1 else 1
            long, short = (_factors(scaling, key, width) for key in ("long_factor", "short_factor"))
            strength = positive(scaling, "attention_factor", float, usual)
            return {_CONTEXT: original, STRENGTH: strength, LONG: long, _SHORT: short}
    return {}


def _factors(scaling: Config, key: str, width: int) -> list[float]:
    given = scaling.get(key)
    if not isinstance(given, list) or len(given) != width // 2:
        raise ConfigError(f"The config's {key} must have {width // 2} numbers. Correct it.")
    return [as_positive(key, each, float) for each in given]


def _divisors(
    base: float, width: int, original: int, factor: float, low: float, high: float
) -> list[float]:
    turns = original / tau * base ** -(np.arange(0, width, 2) / width)
    kept = np.interp(turns, [low, high], [0, 1])
    return [float(each) for each in 1 / ((1 - kept) / factor + kept)]


def fields_of(keys: Config, base: float, width: int) -> Keys:
    """The other way: the fields of a config."""
    original = {_ORIGINAL: keys[_CONTEXT]} if _CONTEXT in keys else {}
    if divisors := keys.get(FREQUENCIES):
        return {"rope_scaling": _llama3(divisors, base, width)}
    if LONG in keys:
        factors = {"long_factor": keys[LONG], "short_factor": keys.get(_SHORT)}
        strength = {"attention_factor": keys.get(STRENGTH, 1.0)}
        return original | {"rope_scaling": {"rope_type": "longrope", **factors, **strength}}
    kind, factor = keys.get(_TYPE, "linear"), keys.get(_FACTOR, keys.get("rope.scale_linear"))
    if kind == "none" or factor in (None, 0, 1):
        return {}
    return {"rope_scaling": {"rope_type": kind, "factor": factor, **original}}


def _llama3(divisors: list[float], base: float, width: int) -> Keys:
    """The tensor does not show its settings, so the usual ones are tried."""
    factor = round(max(divisors), 4)
    for original in (8192, *(1 << power for power in range(3, 21))):
        is_possible = factor > 0 and width == 2 * len(divisors)
        if is_possible and np.allclose(
            _divisors(base, width, original, factor, 1, 4), divisors, 1e-4
        ):
            bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: original}
            return {"rope_type": "llama3", "factor": factor, **bounds}
    raise Error(
        f"No rotary scaling that streamvit tries gives this GGUF's {FREQUENCIES}. Give the model's "
        "own config with --config."
    )

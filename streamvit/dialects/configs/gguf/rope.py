"""The rope as llama.cpp has it: in keys, or as a tensor with a divisor for each frequency."""

import numpy as np

from streamvit.dialects.configs import Config, as_positive, positive, rope, section
from streamvit.dialects.configs.gguf import Algorithm, Entry, Keys, Subject, refuse
from streamvit.errors import ConfigError, Error

LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"
_FREQUENCIES = "rope_freqs.weight"
TENSORS = (_FREQUENCIES, LONG, _SHORT)
_WIDTH, _TYPE, _FACTOR = "rope.dimension_count", "rope.scaling.type", "rope.scaling.factor"
_CONTEXT, STRENGTH = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_OLD_FACTOR = "rope.scale_linear"
# llama.cpp's YaRN has just these.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_YARN_LACKS = ("attention_factor", "mscale", "mscale_all_dim")


def width_of(subject: Subject) -> int:
    """Count the values of a head that rotate."""
    share = positive(subject.fields, "partial_rotary_factor", float, 1)
    return int(subject.facts["head_width"] * share)


def _write(entry: Entry, subject: Subject) -> Keys:
    facts, fields, width = subject.facts, subject.fields, width_of(subject)
    scaling, context = section(fields, "rope_scaling"), facts["context"]
    original = rope.original_context(fields, context)
    keys: Keys = {_WIDTH: width}
    match rope.kind_of(scaling):
        case "linear":
            keys |= {_TYPE: "linear", _FACTOR: positive(scaling, "factor", float)}
        case "yarn":
            for key, usual in (_YARN | dict.fromkeys(_YARN_LACKS)).items():
                if scaling.get(key) not in (None, usual):
                    refuse(f"YaRN {key}", scaling[key])
            factor = positive(scaling, "factor", float, context / original)
            keys |= {_TYPE: "yarn", _FACTOR: factor, _CONTEXT: original}
        case "llama3":
            base = float(facts["rope_theta"])
            keys[_FREQUENCIES] = rope.llama3_divisors(scaling, original, base, width)
        case "longrope":
            long, short = (_factors(scaling, key, width) for key in ("long_factor", "short_factor"))
            strength = rope.long_strength(scaling, original, context)
            keys |= {_CONTEXT: original, STRENGTH: strength, LONG: long, _SHORT: short}
    return keys


def _factors(scaling: Config, key: str, width: int) -> list[float]:
    given = scaling.get(key)
    if not isinstance(given, list) or len(given) != width // 2:
        raise ConfigError(f"The config's {key} must have {width // 2} numbers. Correct it.")
    return [as_positive(key, each, float) for each in given]


def _read(entry: Entry, keys: Keys, config: Config) -> Config:
    base, head_width = positive(config, "rope_theta", float, 10000), config["head_dim"]
    width = positive(keys, _WIDTH, int, head_width)
    share = {"partial_rotary_factor": width / head_width} if width != head_width else {}
    return {"rope_theta": base, **share, **_scaling(keys, base, width)}


def _scaling(keys: Keys, base: float, width: int) -> Config:
    original = {rope.ORIGINAL: keys[_CONTEXT]} if _CONTEXT in keys else {}
    if divisors := keys.get(_FREQUENCIES):
        return {"rope_scaling": _llama3(divisors, base, width)}
    if LONG in keys:
        factors = {"long_factor": keys[LONG], "short_factor": keys.get(_SHORT)}
        strength = {"attention_factor": keys.get(STRENGTH, 1.0)}
        return original | {"rope_scaling": {"rope_type": "longrope", **factors, **strength}}
    kind, factor = keys.get(_TYPE, "linear"), keys.get(_FACTOR, keys.get(_OLD_FACTOR))
    if kind == "none" or factor in (None, 0, 1):
        return {}
    return {"rope_scaling": {"rope_type": kind, "factor": factor, **original}}


def _llama3(divisors: list[float], base: float, width: int) -> Config:
    """Find the settings that give these divisors, by trying the usual ones."""
    factor = round(max(divisors), 4)
    if 0 < factor < 1 << 31 and width == 2 * len(divisors):
        for original in (8192, *(1 << power for power in range(3, 21))):
            scaling = rope.llama3_scaling(factor, original)
            if np.allclose(rope.llama3_divisors(scaling, original, base, width), divisors, 1e-4):
                return scaling
    raise Error(
        f"No rotary scaling that streamvit tries gives this GGUF's {_FREQUENCIES}. Give the "
        "model's own config with --config."
    )


ALGORITHM = Algorithm(
    _write, _read, (_TYPE, _FACTOR, _OLD_FACTOR, _CONTEXT, "rope.scaling.finetuned")
)

"""The settings that decide what a model computes, in one spelling for every form of config."""

from collections.abc import Sequence
from math import isclose, isnan
from typing import Any

import numpy as np

from streamvit.dialects.configs import Config, known, model_types, positive, registry, rope, section
from streamvit.dialects.settings import applies
from streamvit.dialects.table import Table
from streamvit.ledger import Ledger
from streamvit.models.model import Model

DEPTH = "num_hidden_layers"

_CONTEXT = "max_position_embeddings"
_OF_EVERY_LANGUAGE = ("rms_norm_eps", "rope_theta", _CONTEXT)
_YARN = {rope.ORIGINAL: None, "beta_fast": 32, "beta_slow": 1, "attention_factor": None}
_OF_ENCODERS = ("activation", "epsilon", "heads")


def of_language(given: Config) -> dict[str, Any]:
    """Collect a language model's settings, under transformers' names and with its defaults."""
    whole = rope.in_both_spellings(model_types.resolved(registry.in_transformers_form(given)))
    config = section(whole, "text_config") or whole
    fields = model_types.defaults_of(config) | dict(config)
    definition = model_types.definition_of(config)
    if "rms_norm_eps" not in definition.get("defaults", ()):
        return {}  # It is unknown, or no kin of Llama's, so `of_encoders` has its settings.
    names = (*_OF_EVERY_LANGUAGE, *definition.get("settings", ()))
    settings = {name: fields.get(name) for name in names}
    # The other sizes show in the tensors, which prevail over any default.
    settings |= {name: config.get(name) for name in ("num_attention_heads", DEPTH)}
    field = "hidden_activation" if "hidden_activation" in definition["defaults"] else "hidden_act"
    activation = str(fields.get(field) or definition["defaults"][field])
    # A runtime has one GELU or the other, which its table holds to be close.
    settings["activation"] = "gelu" if "gelu" in activation else activation.replace("swish", "silu")
    settings["sliding_window"] = model_types.window_of(config)
    if settings.get("partial_rotary_factor") == 1:  # As good as none.
        del settings["partial_rotary_factor"]
    return known(settings | _scaling(fields))


def _scaling(fields: Config) -> dict[str, Any]:
    scaling = section(fields, "rope_scaling")
    match kind := rope.kind_of(scaling):
        case "llama3":  # A GGUF has only what its settings come to.
            context, width = (positive(fields, each, int) for each in (_CONTEXT, "head_dim"))
            sizes = rope.original_context(fields, context), positive(fields, "rope_theta", float)
            return {"rope_scaling": rope.llama3_divisors(scaling, *sizes, width)}
        case "longrope":
            return {name: scaling.get(name) for name in ("long_factor", "short_factor")}
        case "linear" | "dynamic" | "yarn" if scaling.get("factor") not in (None, 1):
            usual = _YARN if kind == "yarn" else {}
            own = {key: scaling.get(key) for key in usual if scaling.get(key) != usual[key]}
            return {"rope_type": kind, "rope factor": scaling["factor"], **own}
    return {}


def of_encoders(config: Config, model: Model, table: Table) -> dict[str, Any]:
    """Collect the activation, epsilon and heads that the config gives each part, as facts."""
    if not (stated := registry.stated_by(registry.in_transformers_form(config), {}, table)):
        return {}
    facts = {**stated.defaults, **stated.facts}
    wanted = (scope + name for scope in sorted(table.family.members) for name in _OF_ENCODERS)
    return {fact: facts[fact] for fact in wanted if fact in facts and applies(model, fact)}


def cut_to_window(window: int, runtime: str, ledger: Ledger) -> str:
    """Enter that the context is cut to a window which the runtime lacks. Return a sentence on it.

    Up to that length, attending to all tokens is the same as attending to the window.
    """
    for setting in (_CONTEXT, "sliding_window"):
        ledger.omit("setting", setting, f"the context is cut to the window, which {runtime} lacks")
    return (
        f"{runtime} has no sliding window for this model, so the output states a context of "
        f"{window:,} tokens, which is the window's length. Keep your texts within it."
    )


def are_alike(one: Any, other: Any) -> bool:
    """Compare two values, of which one may have been stored as a float32."""
    if isinstance(one, list) and isinstance(other, Sequence):
        return len(one) == len(other) and all(map(are_alike, one, other))
    both = one, other
    are_numbers = all(isinstance(each, int | float | np.floating) for each in both)
    if are_numbers and not all(isinstance(each, int) for each in both):
        return isclose(one, other, rel_tol=1e-4) or (isnan(one) and isnan(other))
    return bool(one == other)

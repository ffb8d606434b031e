"""A config of transformers, made such that mlx-lm and mlx-vlm read the same model from it.

Their classes have defaults of their own or none, and know only the older fields.
"""

from math import isclose
from typing import Any

from streamvit.dialects.configs import Config, get, model_types, positive, rope, section, without
from streamvit.dialects.configs.behaviour import cut_to_window
from streamvit.dialects.settings import objection
from streamvit.errors import Error
from streamvit.ledger import Ledger

# What transformers takes, beyond the defaults that bear on streamvit's own reading.
_DEFAULTS: dict[str | None, Config] = {
    "gemma2": {"query_pre_attn_scalar": 256},
    "qwen3_moe": {"num_experts_per_tok": 8, "norm_topk_prob": False, "mlp_only_layers": []},
    "gemma3": {"image_token_index": 262144},
    "smolvlm": {"image_token_id": 128257},
    "idefics3": {"image_token_id": 128257},
}
_WORKED_OUT = ("head_dim", "num_key_value_heads", "mlp_only_layers")  # Null means the default.
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_CONTEXT = "max_position_embeddings"


def adapted(given: Config, ledger: Ledger, *, is_tied: bool) -> dict[str, Any]:
    """Rewrite a config as MLX needs it. `is_tied` is for weights that have no head."""
    config = _complete(model_types.resolved(given))
    if "vision_config" not in config:
        return _with_window(_language(config, is_tied), ledger, is_alone=True)
    text = _language(section(config, "text_config"), is_tied)
    text = _with_window(text, ledger, is_alone=False)
    vision = _complete(section(config, "vision_config"))
    config |= {"text_config": text, "vision_config": vision, "tie_word_embeddings": is_tied}
    match model_types.type_of(config):
        case "qwen2_5_vl":
            vision["model_type"] = "qwen2_5_vl"
            scaling = {"mrope_section": [16, 24, 24], **section(text, "rope_scaling")}
            text["rope_scaling"] = scaling | {"type": "default", "rope_type": "default"}
            return dict(model_types.flattened(config))
        case "gemma3":
            text["mm_tokens_per_image"] = config["mm_tokens_per_image"]
            text["rope_global_base_freq"] = text["rope_theta"]
            config["hidden_size"] = text["hidden_size"]
    return config


def _complete(node: Config) -> dict[str, Any]:
    own = {key: each for key, each in node.items() if not isinstance(each, dict)}
    defaults = without(model_types.defaults_of(own), "num_labels", "pooler_output_size")
    stated = without(node, *(key for key in _WORKED_OUT if node.get(key) is None))
    return {**defaults, **_DEFAULTS.get(model_types.type_of(node), {}), **stated}


def _language(node: Config, is_tied: bool) -> dict[str, Any]:
    config = _complete(node) | {"tie_word_embeddings": is_tied}
    if config.get("is_causal") is False:
        _refuse(["is_causal=false"])
    if scaling := section(config, "rope_scaling"):
        config["rope_scaling"] = _scaling(scaling, config)
    match model_types.type_of(config):
        case "qwen3_moe":
            config["num_experts"] = config.get("num_local_experts", config["num_experts"])
        case "phi3" if rope.ORIGINAL in scaling:
            config.setdefault(rope.ORIGINAL, scaling[rope.ORIGINAL])
        case "gemma2":
            _refuse([f"{key}=null" for key in _CAPS if not config.get(key, True)])
        case "gemma3_text":
            others = ("final_logit_softcapping", "use_bidirectional_attention")
            _refuse([f"{key}={config[key]!r}" for key in others if config.get(key)])
            config["sliding_window_pattern"] = _pattern(config)
    return config


def _with_window(config: dict[str, Any], ledger: Ledger, *, is_alone: bool) -> dict[str, Any]:
    """State the sliding window as MLX's class takes it, or else a context that fits inside it."""
    kind, window = model_types.type_of(config), model_types.window_of(config)
    if kind == "gemma3_text":
        return config
    if not window:  # transformers' Llama ignores these, and mlx-lm's would not.
        return without(config, "layer_types") if kind in ("llama", "mistral") else config
    # mlx-lm's Llama follows a list of kinds, but fails unless some block sees the whole text.
    if is_alone and kind == "mistral" and "full_attention" in (config.get("layer_types") or ()):
        return config
    if rope.kind_of(section(config, "rope_scaling")) in ("dynamic", "longrope"):
        _refuse([f"sliding_window={window} beside a rotary scaling that goes by the context"])
    ledger.warn(cut_to_window(window, "MLX", ledger))
    return (without(config, "layer_types") if kind == "mistral" else config) | {_CONTEXT: window}


def _scaling(scaling: Config, config: Config) -> dict[str, Any]:
    kind = rope.kind_of(scaling) or "default"
    if kind == "longrope":
        _check_strength(scaling, config)
    if kind != "yarn":
        return {**scaling, "type": kind}
    ignored = {"attention_factor": None, "truncate": True}.items()
    _refuse([f"{key}={scaling[key]!r}" for key, each in ignored if scaling.get(key, each) != each])
    # transformers follows these two only together, and MLX each by itself.
    if not (scaling.get("mscale") and scaling.get("mscale_all_dim")):
        scaling = without(scaling, "mscale", "mscale_all_dim")
    return {rope.ORIGINAL: config[_CONTEXT], **scaling, "type": kind}


def _check_strength(scaling: Config, config: Config) -> None:
    """Refuse a LongRoPE whose attention factor is not the one that MLX works out."""
    context = positive(config, _CONTEXT, int)
    sizes = rope.original_context(config, context), context
    stated = rope.long_strength(scaling, *sizes)
    if not isclose(stated, rope.long_strength({}, *sizes), rel_tol=1e-5):
        _refuse([f"attention_factor={stated:g}"])


def _pattern(config: Config) -> int:
    """Find after how many blocks one attends to the whole text."""
    if (kinds := get(config, "layer_types", list)) is None:
        return int(get(config, "sliding_window_pattern", int) or 6)
    whole = [number for number, kind in enumerate(kinds, start=1) if kind == "full_attention"]
    if not whole or whole != [*range(whole[0], len(kinds) + 1, whole[0])]:
        _refuse(["layer_types that lack full_attention at even intervals"])
    return whole[0]


def _refuse(settings: list[str]) -> None:
    if settings:
        raise Error(objection("MLX", " and ".join(settings)))

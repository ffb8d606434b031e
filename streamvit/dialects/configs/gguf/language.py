"""The keys of a language model, from its facts and its config."""

from streamvit.dialects.configs import Config, as_positive, get, model_types, positive, section
from streamvit.dialects.configs.gguf import (
    ARCHITECTURE,
    CAUSAL,
    GEMMAS,
    Keys,
    layer_types,
    query_scalar,
    refuse,
    rope,
)
from streamvit.dialects.configs.transformers import CARRIED
from streamvit.dialects.table import Table
from streamvit.errors import ConfigError, UsageError
from streamvit.models.model import Facts, Model, within

_COUNTS = {
    "block_count": "depth",
    "context_length": "context",
    "embedding_length": "width",
    "vocab_size": "vocabulary",
    "attention.head_count": "heads",
    "attention.head_count_kv": "key_heads",
    "attention.key_length": "head_width",
    "attention.value_length": "head_width",
}
_REALS = {"attention.layer_norm_rms_epsilon": "rms_epsilon", "rope.freq_base": "rope_theta"}
_USUALLY_CHOSEN = {"llama": 2, "qwen3moe": 8}  # Experts for each token.
_MOST_BLOCKS, _MOST_EXPERTS = 512, 1024


def keys_of(model: Model, table: Table) -> Keys:
    scope = model.family.stack
    facts, architecture = within(scope, model.facts), table.facts[f"{scope}gguf_architecture"]
    if not facts.keys() >= {CARRIED, *_COUNTS.values(), *_REALS.values()}:
        raise UsageError(
            "A GGUF needs the language model's heads, rotary base, epsilon and context, which the "
            "weights do not show. Give the model's config with --config."
        )
    fields = model_types.defaults_of(facts[CARRIED]) | facts[CARRIED]
    keys: Keys = {key: positive(facts, fact, int) for key, fact in _COUNTS.items()}
    keys |= {key: positive(facts, fact, float) for key, fact in _REALS.items()}
    keys["feed_forward_length"] = facts.get("mlp_width") or facts["expert_width"]
    if facts["depth"] > _MOST_BLOCKS or facts.get("experts", 0) > _MOST_EXPERTS:
        refuse("number of blocks or experts", max(facts["depth"], facts.get("experts", 0)))

    width = int(facts["head_width"] * positive(fields, "partial_rotary_factor", float, 1))
    keys["rope.dimension_count"] = width
    keys |= rope.keys_of(fields, keys["rope.freq_base"], keys["context_length"], width)
    if "experts" in facts:
        keys |= _experts(architecture, facts, fields)
    if architecture in GEMMAS:
        keys |= _gemma(architecture, facts, fields)
    if fields.get("is_causal") is False:
        keys[CAUSAL] = False
    if architecture == "qwen2vl" and scope:  # One without its tower is a GGUF's, which has them.
        keys["rope.dimension_sections"] = _sections(model.facts[CARRIED], width)
    named = {key if key in rope.TENSORS else f"{architecture}.{key}": keys[key] for key in keys}
    return {ARCHITECTURE: architecture} | named


def _experts(architecture: str, facts: Facts, fields: Config) -> Keys:
    if architecture == "qwen3moe" and not fields.get("norm_topk_prob"):
        refuse("norm_topk_prob", False)
    chosen = positive(fields, "num_experts_per_tok", int, _USUALLY_CHOSEN[architecture])
    if chosen > facts["experts"]:
        raise ConfigError(f"The config chooses {chosen} of {facts['experts']} experts. Correct it.")
    keys = {"expert_count": facts["experts"], "expert_used_count": chosen}
    return keys | (
        {} if architecture == "llama" else {"expert_feed_forward_length": facts["expert_width"]}
    )


def _gemma(architecture: str, facts: Facts, fields: Config) -> Keys:
    depth, is_second = facts["depth"], architecture == "gemma2"
    sizes = (facts[each] for each in ("depth", "width", "heads", "head_width"))
    if (scalar := fields.get("query_pre_attn_scalar", 256)) != query_scalar(architecture, *sizes):
        refuse("query_pre_attn_scalar", scalar)
    if fields.get("use_bidirectional_attention"):
        refuse("use_bidirectional_attention", True)
    if fields.get("is_causal") is False:
        refuse("is_causal", False)
    keys = {}
    # llama.cpp always caps Gemma 2's attention and logits, and never Gemma 3's attention.
    for cap, usual in {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}.items():
        stated = fields.get(cap, usual if is_second else None)
        if not stated if is_second else stated and cap.startswith("attn"):
            refuse(cap, stated)
        if stated:
            keys[cap] = as_positive(cap, stated, float)

    period = positive(fields, "sliding_window_pattern", int, GEMMAS[architecture][0])
    kinds = (get(fields, "layer_types", list) or layer_types(period, depth))[:depth]
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else 0
    if period < 1 + is_second or kinds != layer_types(period, depth):
        refuse("layer_types", kinds)
    if period > 1:
        keys["attention.sliding_window"] = positive(fields, "sliding_window", int)
        keys["attention.sliding_window_pattern"] = period
    if not is_second:
        keys["rope.freq_base_swa"] = positive(fields, "rope_local_base_freq", float)
    return keys


def _sections(whole: Config, width: int) -> list[int]:
    scaling = section(section(whole, "text_config"), "rope_scaling")
    sections = get(scaling, "mrope_section", list) or [16, 24, 24]
    counts = [as_positive("mrope_section", each, int) for each in sections]
    if len(counts) != 3 or 2 * sum(counts) != width or scaling.get("mrope_interleaved"):
        refuse("mrope_section", sections)
    return [*counts, 0]

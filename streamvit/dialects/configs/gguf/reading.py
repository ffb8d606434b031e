"""The metadata of a language model, read as a config of transformers."""

from streamvit.dialects.configs import Config, Translation, known, model_types, positive
from streamvit.dialects.configs.gguf import (
    ARCHITECTURE,
    CAUSAL,
    FIELDS,
    GEMMAS,
    Keys,
    layer_types,
    query_scalar,
    rope,
)
from streamvit.errors import listing
from streamvit.io import limits
from streamvit.models.model import within

# No key says these: the tensors show them.
TIED, _ONLY_QKV_BIASES, _DTYPE = "tied", "only_qkv_biases", "matrix_dtype"

_TYPES = {"gemma3": "gemma3_text", "qwen3moe": "qwen3_moe", "qwen2vl": "qwen2"}
_TOKENS = {"bos": "bos_token_id", "eos": "eos_token_id", "padding": "pad_token_id"}
# The keys, after the architecture's name, that say what a config says.
OF_A_CONFIG = {
    *(*FIELDS, CAUSAL),
    *("attention.value_length", "attention.sliding_window_pattern", "rope.dimension_count"),
    *("rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned"),
}
_OTHERS = {"rope.dimension_sections"}  # Those that text alone does not need.
_MOST_BLOCKS = 4096


def recognise(config: Config) -> bool:
    return "model_type" not in config and isinstance(config.get(ARCHITECTURE), str)


def translated(metadata: Config) -> Config:
    architecture = metadata[ARCHITECTURE]
    keys = within(f"{architecture}.", metadata)
    config: Keys = {"model_type": _TYPES.get(architecture, architecture)}
    if model_types.definition_of(config).get("family") is None or "block_count" not in keys:
        return {"model_type": f"{architecture} of GGUF"}
    if architecture == "llama" and keys.get("expert_count"):
        config["model_type"] = "mixtral"
    elif architecture == "llama" and metadata[_ONLY_QKV_BIASES]:
        config["model_type"] = "qwen2"  # transformers' Llama has all four, or none.
    config |= {field: keys[key] for key, field in FIELDS.items() if keys.get(key)}
    config |= known(
        {field: metadata.get(f"tokenizer.ggml.{role}_token_id") for role, field in _TOKENS.items()}
    )
    config |= {
        "architectures": [model_types.class_of(config)],
        "tie_word_embeddings": metadata[TIED],
        "dtype": metadata[_DTYPE],
    }

    width, heads = (positive(config, each, int) for each in ("hidden_size", "num_attention_heads"))
    head_width = config["head_dim"] = positive(config, "head_dim", int, width // heads)
    config.setdefault("num_key_value_heads", heads)
    base = config["rope_theta"] = positive(config, "rope_theta", float, 10000)
    if (rotated := positive(keys, "rope.dimension_count", int, head_width)) != head_width:
        config["partial_rotary_factor"] = rotated / head_width
    tensors = {name: metadata[name] for name in rope.TENSORS if name in metadata}
    config |= rope.fields_of(keys | tensors, base, rotated)

    if keys.get(CAUSAL) is False:
        config["is_causal"] = False
    if architecture == "phi3":
        config.setdefault("pad_token_id", None)  # Its default may lie outside the vocabulary.
    if architecture == "qwen3moe":
        config |= {"num_experts": config.pop("num_local_experts", None), "norm_topk_prob": True}
    if architecture in GEMMAS:
        depth = positive(config, "num_hidden_layers", int)
        limits.check_limit("The GGUF", "blocks", depth, _MOST_BLOCKS)
        has_window = "sliding_window" in config or architecture == "gemma2"
        period = positive(keys, "attention.sliding_window_pattern", int, GEMMAS[architecture][0])
        config["layer_types"] = layer_types(period if has_window else 1, depth)
        config["query_pre_attn_scalar"] = query_scalar(
            architecture, depth, width, heads, head_width
        )
    return config


def _losses(metadata: Config) -> list[str]:
    keys = within(f"{metadata[ARCHITECTURE]}.", metadata).keys() - OF_A_CONFIG - _OTHERS
    if rope.LONG in metadata or metadata.get(f"{metadata[ARCHITECTURE]}.{rope.STRENGTH}") == 1:
        keys -= {rope.STRENGTH}  # transformers has it only beside long factors.
    if metadata.get(f"{metadata[ARCHITECTURE]}.pooling_type") in range(4):
        keys -= {"pooling_type"}  # A folder has these kinds in its modules.json.
    names = listing(sorted(keys))
    return [f"streamvit does not know the GGUF's {names}, and leaves that out."] if names else []


TRANSLATION = Translation(recognise, translated, _losses)

"""The params.json of Meta's Llama, and of Mistral, which is read as a config of transformers."""

from streamvit.dialects.configs import Config, Translation, get, known, rope
from streamvit.errors import ConfigError, listing

_FIELDS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
}
_FACTORS = ("rope_scale_factor", "rope_scaling_factor")
_OTHERS = {
    *("norm_eps", "vocab_size", "use_scaled_rope", "tied_embeddings"),
    *("multiple_of", "ffn_dim_multiplier", "max_batch_size"),  # The shapes tell the MLP's width.
}
_LLAMA_3 = {"vocab_size": 128256, "bos_token_id": 128000, "eos_token_id": 128001}
# Llama 3.1, 3.2 and 3.3 do not state their rope factor. It goes by their width and their depth.
_RELEASED_FACTORS = {
    **dict.fromkeys([(2048, 16), (3072, 28)], 32.0),
    **dict.fromkeys([(4096, 32), (8192, 80), (16384, 126)], 8.0),
}


def recognise(config: Config) -> bool:
    return "model_type" not in config and {"dim", "n_heads"} <= config.keys()


def translated(params: Config) -> Config:
    config = known({name: params[key] for key, name in _FIELDS.items() if key in params})
    config["model_type"] = "mistral" if params.get("sliding_window") else "llama"
    config["rms_norm_eps"] = params.get("norm_eps", 1e-5)
    config.setdefault("num_key_value_heads", params["n_heads"])
    config.setdefault("rope_theta", 10000.0)
    if params.get("tied_embeddings"):
        config["tie_word_embeddings"] = True
    vocabulary = get(params, "vocab_size", int) or -1  # Llama 2 leaves it to the tokenizer.
    if vocabulary > 0:
        config |= _LLAMA_3 if vocabulary == _LLAMA_3["vocab_size"] else {"vocab_size": vocabulary}
    config.setdefault("max_position_embeddings", _context(params, vocabulary))
    if params.get("use_scaled_rope"):
        config["rope_scaling"] = rope.llama3_scaling(_factor(params), 8192)
    return config


def _context(params: Config, vocabulary: int) -> int:
    """Guess the context from the release that has these settings."""
    if params.get("use_scaled_rope"):
        return 131072
    if "hidden_dim" in params:  # Mistral's.
        return 32768
    if vocabulary >= _LLAMA_3["vocab_size"]:
        return 8192
    if (get(params, "rope_theta", int, float) or 0) > 10000:  # Code Llama.
        return 16384
    # Of the first Llamas, only the largest has Llama 2's epsilon. It has no grouped heads.
    is_65b = params["dim"] == 8192 and "n_kv_heads" not in params
    return 2048 if is_65b or params.get("norm_eps") == 1e-6 else 4096


def _factor(params: Config) -> float:
    stated = (float(each) for key in _FACTORS if (each := get(params, key, int, float)))
    size = get(params, "dim", int), get(params, "n_layers", int)
    if factor := next(stated, None) or _RELEASED_FACTORS.get(size):
        return factor
    raise ConfigError(
        "params.json does not state its rotary factor, and Meta released no Llama of this size. "
        'Add "rope_scale_factor" to that file: Llama 3.1 has 8, and Llama 3.2 has 32.'
    )


def _losses(params: Config) -> list[str]:
    names = listing(sorted(params.keys() - _FIELDS.keys() - _OTHERS - set(_FACTORS)))
    return [f"streamvit does not know {names} in params.json, and leaves that out."] * bool(names)


TRANSLATION = Translation(recognise, translated, _losses)

"""The params.json of Meta's Llama, and of Mistral, which is read as a config of transformers."""

from streamvit.dialects.configs import Config, get, known
from streamvit.errors import listing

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
_USUAL_FACTOR = 8.0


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
    if params.get("use_scaled_rope"):
        config.setdefault("max_position_embeddings", 131072)
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": _factor(params) or _USUAL_FACTOR,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return config


def _factor(params: Config) -> float | None:
    return next((float(each) for key in _FACTORS if (each := get(params, key, int, float))), None)


def warnings(params: Config) -> list[str]:
    found = []
    if params.get("use_scaled_rope") and not _factor(params):
        found.append(
            f"params.json does not state its rotary factor, so it is taken as {_USUAL_FACTOR:g}, "
            'as in Llama 3.1. For Llama 3.2, add "rope_scale_factor": 32 to that file.'
        )
    if names := listing(sorted(params.keys() - _FIELDS.keys() - _OTHERS - set(_FACTORS))):
        found.append(f"streamvit does not know {names} in params.json, and leaves that out.")
    return found

"""A config of transformers as that library understands it: by its `model_type`."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from streamvit.dialects.configs import Config, get, section, without
from streamvit.dialects.configs.template import Field
from streamvit.models.family import Family, built_in_families

# The sub-config of a composition that describes each kind of part.
SUB_CONFIGS = {"vision": "vision_config", "language": "text_config", "text": "text_config"}
LEGACY_EOS = 2  # With this id, transformers' CLIP pools at the largest id instead.

_DTYPES = ("dtype", "torch_dtype")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OF_THE_WHOLE = ("vision_", "image_", "video_", "architectures", "auto_map")


@cache
def _definitions() -> Mapping[str, Config]:
    return tomllib.loads((files(__package__) / "model_types.toml").read_text("utf-8"))


def type_of(config: Config) -> str | None:
    kind = config.get("model_type")
    return kind if isinstance(kind, str) else None


def definition_of(config: Config) -> Config:
    return _definitions().get(type_of(config) or "", {})


def is_foreign(config: Config) -> bool:
    """Does it name a model that is none of streamvit's families?"""
    return bool(type_of(config)) and "family" not in definition_of(config)


def class_of(config: Config) -> str:
    """Name the class of a language model with its head."""
    name = (type_of(config) or "llama").title().replace("_", "")
    return str(definition_of(config).get("class", f"{name}ForCausalLM"))


def nodes_of(config: Config) -> dict[Field, Config]:
    """List the config and its sub-configs, by their paths."""
    inner = {(key,): each for key, each in config.items() if key.endswith("_config")}
    return {(): config} | {path: each for path, each in inner.items() if isinstance(each, dict)}


def language_nodes(config: Config) -> dict[Field, Config]:
    """List the config and its language model's, either of which may hold that one's settings."""
    return {path: node for path, node in nodes_of(config).items() if path in ((), ("text_config",))}


def defaults_of(config: Config) -> dict[str, Any]:
    """Collect what transformers takes for absent fields, nested as the config is."""
    nodes = {path: _own_defaults(node) for path, node in nodes_of(config).items()}
    return nodes.pop(()) | {key: each for (key,), each in nodes.items()}


def _own_defaults(config: Config) -> dict[str, Any]:
    defaults = dict(definition_of(config).get("defaults", {}))
    sizes = defaults | dict(config)
    width, heads = sizes.get("hidden_size"), sizes.get("num_attention_heads")
    if defaults and type(width) is int and type(heads) is int and heads > 0:
        following = {"num_key_value_heads": heads, "head_dim": width // heads}
        defaults = following | {"pooler_output_size": width} | defaults
    return defaults | {"num_labels": len(section(config, "id2label")) or 2}


def window_of(config: Config) -> int | None:
    """Get a language model's sliding window, or None if no block can meet a longer text."""
    fields = {**definition_of(config).get("defaults", {}), **config}
    window: int | None = get(fields, "sliding_window", int)
    kinds = get(fields, "layer_types", list) or ["sliding_attention"]
    context = get(fields, "max_position_embeddings", int, float)
    is_used = fields.get("use_sliding_window", True) and "sliding_attention" in kinds
    is_met = is_used and type_of(config) != "llama" and not (context and (window or 0) >= context)
    return window if window and is_met else None


def is_flat(config: Config) -> bool:
    """Does it have the language model's fields at the top, as Qwen's older form does?"""
    return bool(definition_of(config).get("flat")) and config.get("text_config") is None


def flattened(config: Config) -> Config:
    """Move the language model's fields to the top, for the libraries that take no other form."""
    return without(config, "text_config") | without(section(config, "text_config"), "model_type")


def resolved(config: Config) -> Config:
    """Complete each sub-config as transformers would build it."""
    definition, result = definition_of(config), dict(config)
    if is_flat(config):
        result["text_config"] = {k: config[k] for k in config if not k.startswith(_OF_THE_WHOLE)}
    for key, kind in definition.get("parts", {}).items():
        part = {"model_type": kind, **section(result, key)}
        if key in definition.get("fixed", ()):
            part["model_type"] = kind
        if type_of(config) == "clip":
            # A legacy block overrides the newer one, even with the fields that it leaves out.
            if (legacy := get(config, f"{key}_dict", dict)) is not None:
                part |= _definitions()[kind]["defaults"] | legacy
                del result[f"{key}_dict"]
            # The whole model takes its own, and a tower that is loaded alone takes this one.
            width = config.get("projection_dim", definition["defaults"]["projection_dim"])
            part |= {"model_type": kind, "projection_dim": width}
        result[key] = part
    return result


def config_for(family: Family, config: Config) -> Config | None:
    """Pick the config or its part that is for this family. None if it is of another kind."""
    key = SUB_CONFIGS.get(family.kind)
    if key and section(config, key):
        config = _inheriting(section(config, key), config, family.kind)
    elif key == "text_config" and section(config, "vision_config"):
        return None
    if key and "alone" in definition_of(config):
        config = _alone(config)
    own = definition_of(config).get("family")
    return config if own is None or built_in_families().get(own).kind == family.kind else None


def nodes_for(family: Family, whole: Config) -> dict[str, Config]:
    """List the config of a family and the sub-config of each of its parts, by their prefixes."""
    if (config := config_for(family, whole)) is None:
        return {}
    parts = ((at, SUB_CONFIGS.get(part.kind)) for at, part in family.members.items() if at)
    return {"": config} | {at: section(config, key) for at, key in parts if key}


def _inheriting(part: Config, whole: Config, kind: str) -> Config:
    inherited = (*_DTYPES, *_TOKENS) if kind == "language" else _DTYPES
    found = {key: whole[key] for key in inherited if part.get(key) is None and key in whole}
    if kind == "language" and whole.get("tie_word_embeddings"):
        found["tie_word_embeddings"] = True
    # SmolVLM's names a class that only its authors have.
    is_stale = kind == "language" and not (is_foreign(part) or "auto_map" in part)
    return {**(without(part, "architectures") if is_stale else part), **found}


def _alone(config: Config) -> Config:
    """Restate a part as its plain type, which has other defaults and no rope for pictures."""
    definition = definition_of(config)
    theirs = _definitions()[definition["alone"]]["defaults"]
    ours = definition.get("defaults", {}).items()
    result = {key: each for key, each in ours if theirs.get(key) != each}
    result |= without(config, "architectures", "auto_map", "image_token_id", "video_token_id")
    for key in ("rope_parameters", "rope_scaling"):
        rope = {name: each for name, each in section(config, key).items() if "mrope" not in name}
        rope |= {name: "default" for name in ("type", "rope_type") if rope.get(name) == "mrope"}
        if rope:
            result[key] = rope
    return result | {"model_type": definition["alone"]}


def in_dtype(config: Config, dtype: str | None) -> dict[Field, str]:
    """Give this dtype to each field that names one, since transformers loads weights in that."""
    return {
        (*path, key): dtype
        for path, node in nodes_of(config).items()
        for key in _DTYPES
        if dtype and node.get(key)
    }

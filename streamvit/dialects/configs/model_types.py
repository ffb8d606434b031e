"""A config of transformers as that library understands it: by its `model_type`."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from streamvit.dialects.configs import Config, get, section
from streamvit.dialects.configs.template import Field

# The sub-config of a composition that describes each family.
SUB_CONFIGS = {"vit": "vision_config", "llama": "text_config", "text": "text_config"}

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
    """A language model's."""
    name = (type_of(config) or "llama").title().replace("_", "")
    return str(definition_of(config).get("class", f"{name}ForCausalLM"))


def nodes_of(config: Config) -> dict[Field, Config]:
    """The config and its sub-configs."""
    inner = {(key,): each for key, each in config.items() if key.endswith("_config")}
    return {(): config} | {path: each for path, each in inner.items() if isinstance(each, dict)}


def defaults_of(config: Config) -> dict[str, Any]:
    """In the config's own shape."""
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


def resolved(config: Config) -> Config:
    """With each sub-config as transformers would build it."""
    definition, result = definition_of(config), dict(config)
    if "alone" in definition and "text_config" not in config and "vision_config" in config:
        # The older form of Qwen's has the language model's fields at the top.
        result["text_config"] = _without_the_whole(config)
    for key, kind in definition.get("parts", {}).items():
        part = {"model_type": kind, **section(config, key)}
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


def config_for(family: str, config: Config) -> Config | None:
    """The config itself, or its part for this family. None if it is about another model."""
    key = SUB_CONFIGS.get(family)
    if key and section(config, key):
        config = _inheriting(section(config, key), config, family)
    elif key == "text_config" and section(config, "vision_config"):
        return None
    if family == "llama" and "alone" in definition_of(config):
        config = _without_images(config)
    return config if definition_of(config).get("family", family) == family else None


def _inheriting(part: Config, whole: Config, family: str) -> Config:
    inherited = (*_DTYPES, *_TOKENS) if family == "llama" else _DTYPES
    found = {key: whole[key] for key in inherited if part.get(key) is None and key in whole}
    if family == "llama" and whole.get("tie_word_embeddings"):
        found["tie_word_embeddings"] = True
    return {**part, **found}


def _without_the_whole(config: Config) -> dict[str, Any]:
    return {key: each for key, each in config.items() if not key.startswith(_OF_THE_WHOLE)}


def _without_images(config: Config) -> Config:
    result = _without_the_whole(config)
    for key in ("rope_parameters", "rope_scaling"):
        rope = {name: each for name, each in section(config, key).items() if "mrope" not in name}
        rope |= {name: "default" for name in ("type", "rope_type") if rope.get(name) == "mrope"}
        if rope:
            result[key] = rope
    return result | {"model_type": definition_of(config)["alone"]}


def in_dtype(config: Config, dtype: str | None) -> dict[Field, str]:
    """transformers loads weights in the dtype that a config, or one of its parts', names."""
    return {
        (*path, key): dtype
        for path, node in nodes_of(config).items()
        for key in _DTYPES
        if dtype and node.get(key)
    }

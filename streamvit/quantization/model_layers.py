"""What a model's config says of a quantized layer, where its tensors do not show it."""

import re
from collections.abc import Mapping

from streamvit.dialects.configs import Config, model_types, section
from streamvit.tensor import Tensor

# In transformers' names. A tower's blocks are an encoder's.
_LAYER = re.compile(
    r"((model|language_model|text_model)\.)*"
    r"(layers\.\d+\.(?P<branch>self_attn|mlp|block_sparse_moe)\.(\w+\.)*)?(?P<name>\w+)"
)
_TAKE_THE_WIDTH = re.compile(r"(q|k|v|qkv|gate|up|gate_up)_proj|w[13]|gate|embed_tokens|lm_head")
_BESIDE_THE_LAST = {"down_proj": ("up_proj", "gate_up_proj"), "w2": ("w3",)}
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")


def language_of(config: Config) -> Config:
    """Return the language model's config, with transformers' defaults for what it lacks."""
    whole = model_types.resolved(config)
    own = section(whole, "text_config") or whole
    stated = {key: value for key, value in own.items() if value is not None}
    return model_types.defaults_of(stated) | stated


def lacks_bias(layer: str, language: Config) -> bool:
    """Is it certain that the model has no bias for this layer?"""
    found, definition = _LAYER.fullmatch(layer), model_types.definition_of(language)
    if not (found and "family" in definition):
        return False
    if found["branch"] != "self_attn":
        kind, field = "up", "mlp_bias"
    else:
        kind, field = "out" if found["name"] == "o_proj" else "q", "attention_bias"
    if "alone" in definition:
        definition = model_types.definition_of({"model_type": definition["alone"]})
    is_in_a_block = found["branch"] is not None
    has_it = definition.get("tensors", {}).get(f"block.0.{kind}.bias", language.get(field))
    return not has_it if is_in_a_block else found["name"] == "lm_head"


def is_conv1d(weight: str, config: Config) -> bool:
    """Is this a weight that the model keeps as [in, out], and a quantizer as [out, in]?

    See transformers' integrations/bitsandbytes.py.
    """
    return config.get("model_type") in _WITH_CONV1D and bool(_CONV1D.fullmatch(weight))


def input_width(layer: str, tensors: Mapping[str, Tensor], language: Config) -> int:
    """Return the width of what a layer takes in, or 0 where that is not known."""
    if not (found := _LAYER.fullmatch(layer)):
        return 0
    name, sizes = found["name"], {key: each for key, each in language.items() if type(each) is int}
    if _TAKE_THE_WIDTH.fullmatch(name):
        return sizes.get("hidden_size", 0)
    if name == "o_proj" and model_types.definition_of(language):  # Others' values may be wider.
        return sizes.get("num_attention_heads", 0) * sizes.get("head_dim", 0)
    for other in _BESIDE_THE_LAST.get(name, ()):
        tensor = tensors.get(f"{layer.removesuffix(name)}{other}.weight")
        if tensor and len(tensor.shape) > 1:
            return tensor.shape[-2] // (2 if other == "gate_up_proj" else 1)
    return 0

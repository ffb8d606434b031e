"""The flat config.json of LLaVA's authors, which is read as the nested one of transformers.

It is the language model's config, with fields of their own that mostly start with `mm_`.
"""

import re

from streamvit.dialects.configs import Config, Configs, Translation, get, known, section, without
from streamvit.dialects.configs.model_types import type_of
from streamvit.dialects.configs.preprocessing import PREPROCESSOR, PROCESSOR
from streamvit.ledger import Ledger
from streamvit.models.model import Model

# Two fields that the authors do not have: the config of an added tower, and the id of `<image>`.
TOWER = "mm_vision_config"
IMAGE_TOKEN = "mm_image_token_index"

_THEIR_OWN = re.compile(
    r".*(?<![a-z])mm_.*|image_.*|tokenizer_.*|(freeze|tune|unfreeze)_.*|architectures|auto_map"
    r"|_name_or_path"
)
_TYPES = {"": "llama", "qwen": "qwen2"}
_USUAL: dict[str, tuple[object, ...]] = {
    "image_aspect_ratio": ("square", "pad"),
    "mm_patch_merge_type": ("flat",),
    "mm_use_im_start_end": (False,),
    "s2": (False,),
}
# The tower's own config is not in the folder. These are the same in all of OpenAI's.
_OPENAI = re.compile(r"openai/clip-vit-(base|large)-patch(\d\d)(-336)?")
_OPENAI_SIZES = {"base": (768, 12), "large": (1024, 16)}


def recognise(config: Config) -> bool:
    return "text_config" not in config and any(key.startswith("mm_") for key in config)


def translated(config: Config) -> Config:
    kind = re.sub(r"^llava[_-]?", "", type_of(config) or "")
    text = {key: each for key, each in config.items() if not _THEIR_OWN.fullmatch(key)}
    with_class = config.get("mm_vision_select_feature") == "cls_patch"
    fields = {
        "model_type": "llava",
        "text_config": text | {"model_type": _TYPES.get(kind, kind)},
        "vision_config": section(config, TOWER) or _tower(config),
        "image_token_index": config.get(IMAGE_TOKEN),
        "vision_feature_layer": config.get("mm_vision_select_layer"),
        "vision_feature_select_strategy": "full" if with_class else "default",
        "torch_dtype": config.get("torch_dtype"),
        "dtype": config.get("dtype"),
    }
    return known(fields)


def _tower(config: Config) -> Config:
    """Make the tower's config from its name. That has no type, so it gets no defaults."""
    name = _OPENAI.fullmatch(get(config, "mm_vision_tower", str) or "")
    if not name:
        return {"model_type": None}
    width, heads = _OPENAI_SIZES[name[1]]
    tower = {"model_type": None, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    fits = config.get("mm_hidden_size") == width
    return tower | ({"hidden_size": width, "num_attention_heads": heads} if fits else {})


def named_sizes(config: Config) -> Config:
    """Read the sizes of patch and picture from the tower's name, if it is one of OpenAI's."""
    name = _OPENAI.fullmatch(get(config, "mm_vision_tower", str) or "")
    return {"patch_size": int(name[2]), "image_size": 336 if name[3] else 224} if name else {}


def _processors(config: Config, written: Configs, model: Model, ledger: Ledger) -> Configs:
    """Make the files with which transformers' AutoProcessor prepares prompts and pictures."""
    if model.family.name != "llava":  # Only a part is left.
        return {}
    if PREPROCESSOR not in written:
        ledger.note(
            f"The output has no {PREPROCESSOR}, which AutoProcessor needs. It comes from the "
            "tower's folder: give that with --add."
        )
        return {}
    pictures = without(written[PREPROCESSOR], "feature_extractor_type")
    pictures["image_processor_type"] = "CLIPImageProcessor"
    if config.get("image_aspect_ratio") == "pad":
        pictures |= {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    whole = {
        "processor_class": "LlavaProcessor",
        "image_token": "<image>",
        "patch_size": model.of_tower("patch_size"),
        "num_additional_image_tokens": 1,  # The class token.
        "vision_feature_select_strategy": translated(config)["vision_feature_select_strategy"],
    }
    return {PREPROCESSOR: pictures, PROCESSOR: whole}


def _losses(config: Config) -> list[str]:
    odd = [key for key, usual in _USUAL.items() if config.get(key) not in (None, *usual)]
    return [
        f"The source has {key}={config[key]!r}, which only the code of LLaVA's authors follows. "
        "Elsewhere, images become other tokens."
        for key in odd
    ]


TRANSLATION = Translation(
    recognise,
    translated,
    _losses,
    bears_on_parts=False,
    facts=lambda config: {"has_image_token": True} if IMAGE_TOKEN in config else {},
    companions=_processors,
)

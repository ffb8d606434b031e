"""Tiny models of transformers, and what they compute."""

import json
from pathlib import Path

import torch
import transformers

from tests.support.models import images, pretrained, randomised

IMAGE_TOKEN = 3
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "rope_theta": 50.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}
BLOCKS = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
VISION = {**BLOCKS, "intermediate_size": 40, "image_size": 8, "patch_size": 4}
TEXT = {**BLOCKS, "intermediate_size": 20, "vocab_size": 30, "bos_token_id": 0, "eos_token_id": 2}
LANGUAGE = {
    **BLOCKS,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 40,
    "pad_token_id": 0,
}
WORDS = torch.tensor([[1, 17, 25, 9, 4, 31, 8, 22, 13, 5, 27, 11]])


def language_config(kind="llama", **settings):
    return transformers.AutoConfig.for_model(kind, **LANGUAGE | settings)


def new_language_model(kind="llama", **settings):
    return randomised(
        transformers.AutoModelForCausalLM.from_config(language_config(kind, **settings))
    )


def new_llava(text=None, vision=None, **settings):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION | (vision or {})),
        text_config=text or language_config(),
        **{"image_token_index": IMAGE_TOKEN, "image_seq_length": 4} | settings,
    )
    return randomised(transformers.LlavaForConditionalGeneration(config))


def new_clip(vision=None, text=None):
    towers = {"vision_config": VISION | (vision or {}), "text_config": TEXT | (text or {})}
    return randomised(transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=7)))


def new_vit(**settings):
    config = transformers.ViTConfig(**VISION | {"num_labels": 5} | settings)
    return randomised(transformers.ViTForImageClassification(config))


def new_qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 50.0}
    vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 4, "fullatt_block_indexes": [1]}
    text = LANGUAGE | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return randomised(transformers.Qwen2_5_VLForConditionalGeneration(config))


def folder_of(model, folder="in"):
    model.save_pretrained(folder)
    return folder


def config_in(folder="out", name="config.json"):
    return json.loads(Path(folder, name).read_text())


def edit_config(folder, edit, name="config.json"):
    config = config_in(folder, name)
    Path(folder, name).write_text(json.dumps(edit(config) or config))


def loaded_as_it_says(folder="out"):
    [name] = config_in(folder)["architectures"]
    model = pretrained(getattr(transformers, name), folder)
    assert type(model.config) is type(transformers.AutoConfig.from_pretrained(folder))
    return model


def result_of(model, size=8):
    if isinstance(model, transformers.LlavaForConditionalGeneration):
        count = (size // 4) ** 2 + (model.config.vision_feature_select_strategy == "full")
        ids = torch.cat([WORDS[:, :1], torch.full((1, count), IMAGE_TOKEN), WORDS[:, 1:]], dim=1)
        return model(input_ids=ids, pixel_values=images(size)[:1]).logits
    if isinstance(model, transformers.CLIPModel):
        result = model(torch.tensor([[1, 5, 29, 7], [1, 7, 29, 0]]), images(size))
        return torch.cat([result.image_embeds, result.text_embeds])
    result = model(images(size)) if hasattr(model.config, "patch_size") else model(WORDS)
    return result.get("logits", result[0])

"""A tiny model of each family in transformers, with settings that differ from its defaults."""

import torch
import transformers

from tests.support.models import images, randomised
from tests.support.transformers import IMAGE_TOKEN, LANGUAGE, VISION, WORDS

_GEMMA = {"head_dim": 6, "query_pre_attn_scalar": 11, "sliding_window": 4}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}, "rms_norm_eps": 0.01}
LANGUAGES = {
    "llama": _ROPE,
    "mistral": _ROPE | {"sliding_window": 4},
    "qwen2": _ROPE,
    "qwen3": _ROPE | {"head_dim": 6},
    "gemma2": _ROPE | _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _ROPE,
    "mixtral": _ROPE | {"num_local_experts": 3},
    "qwen3_moe": _ROPE
    | {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
    | {"mlp_only_layers": [0], "norm_topk_prob": True},
}
TOWERS = {
    "clip_vision_model": {},
    "siglip_vision_model": {"vision_use_head": False},
    "dinov2": {"intermediate_size": 96},
    "deit": {},
    "dinov3_vit": {"num_register_tokens": 2, "rope_theta": 30.0},
}
# The tokens that each puts before the patches.
_PREFIXES = {"siglip_vision_model": 0, "deit": 2, "dinov3_vit": 3}
_TILES = {"image_grid_pinpoints": [[8, 16], [16, 8]], "image_token_index": IMAGE_TOKEN}
_SIGLIP_TEXT = {key: VISION[key] for key in VISION if "_size" not in key}
_SIGLIP_TEXT |= {"hidden_size": 12, "intermediate_size": 20, "vocab_size": 40}
_SIGLIP_TEXT |= {"projection_size": 24, "max_position_embeddings": 12}


def text(kind):
    return {"model_type": kind, **LANGUAGE, **LANGUAGES[kind]}


def tower(kind, **settings):
    return {"model_type": kind, **VISION, **TOWERS[kind], **settings}


def build(class_name, **fields):
    model_class = getattr(transformers, class_name)
    fields.pop("model_type", None)
    return randomised(model_class(model_class.config_class(**fields)))


def language(kind):
    config = transformers.AutoConfig.for_model(**text(kind))
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def llava(vision, language, name="Llava", **settings):
    parts = {"vision_config": tower(vision), "text_config": text(language)}
    fields = {"image_token_index": IMAGE_TOKEN, "vision_feature_layer": -1} | settings
    return build(f"{name}ForConditionalGeneration", **parts, **fields)


def smolvlm(name="SmolVLM"):
    parts = {"vision_config": dict(VISION), "text_config": text("llama")}
    fields = {"image_token_id": IMAGE_TOKEN, "pad_token_id": 0}
    return build(f"{name}ForConditionalGeneration", **parts, **fields)


def gemma3():
    parts = {"vision_config": tower("siglip_vision_model"), "text_config": text("gemma3_text")}
    fields = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 4}
    return build("Gemma3ForConditionalGeneration", **parts, **fields)


def qwen2_5_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 50.0}
    vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 40, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 4, "window_size": 8}
    return build(
        "Qwen2_5_VLForConditionalGeneration",
        text_config=LANGUAGE | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        image_token_id=IMAGE_TOKEN,
    )


def siglip(name="Siglip", **vision):
    towers = {"vision_config": VISION | vision, "text_config": dict(_SIGLIP_TEXT)}
    return build(f"{name}Model", **towers)


def dinov3(**settings):
    return build("DINOv3ViTModel", **tower("dinov3_vit", **settings))


# Each with the name of its family, and how to make it.
MODELS = {
    **{
        kind: (
            "llama" if kind in ("mistral", "qwen2", "phi3") else kind,
            lambda k=kind: language(k),
        )
        for kind in LANGUAGES
    },
    "siglip": ("siglip", siglip),
    "siglip2": ("siglip", lambda: siglip("Siglip2", num_patches=4)),
    "siglip_vision_model": ("vit", lambda: build("SiglipVisionModel", **VISION)),
    "deit": ("deit", lambda: build("DeiTForImageClassificationWithTeacher", **VISION)),
    "deit, one head": ("deit", lambda: build("DeiTForImageClassification", **VISION)),
    "dinov3_vit": ("dinov3", dinov3),
    "dinov3_vit, gated": (
        "dinov3",
        lambda: dinov3(use_gated_mlp=True, hidden_act="silu", num_register_tokens=0),
    ),
    "llava": ("llava", lambda: llava("siglip_vision_model", "qwen3_moe")),
    "llava_next": (
        "llava_next",
        lambda: llava("clip_vision_model", "mistral", "LlavaNext", **_TILES),
    ),
    "llava_onevision": (
        "llava_onevision",
        lambda: llava("siglip_vision_model", "qwen2", "LlavaOnevision", **_TILES),
    ),
    "smolvlm": ("smolvlm", smolvlm),
    "idefics3": ("smolvlm", lambda: smolvlm("Idefics3")),
    "qwen2_5_vl": ("qwen2_5_vl", qwen2_5_vl),
    "gemma3": ("gemma3", gemma3),
}
COMPOSITIONS = ["llava", "llava_next", "llava_onevision", "smolvlm", "idefics3"]
COMPOSITIONS += ["qwen2_5_vl", "gemma3"]


def new(name):
    return MODELS[name][1]()


def patches(pictures):
    """As SigLIP 2's processor cuts them up."""
    count, _, height, width = pictures.shape
    cut = pictures.reshape(count, 3, height // 4, 4, width // 4, 4).permute(0, 2, 4, 3, 5, 1)
    flat = cut.reshape(count, -1, 48)
    shapes = torch.tensor([[height // 4, width // 4]] * count)
    return {
        "pixel_values": flat,
        "pixel_attention_mask": torch.ones(flat.shape[:2]),
        "spatial_shapes": shapes,
    }


def _picture_for(config, size):
    """The inputs for one picture, and how many tokens it becomes."""
    picture, side = images(size)[:1], size // 4
    match config.model_type:
        case "llava":
            prefix = _PREFIXES.get(config.vision_config.model_type, 1)
            return {"pixel_values": picture}, side**2 + prefix - 1
        case "llava_next" | "llava_onevision":
            tiles = torch.cat([picture, images(size) * 2])[None]
            inputs = {"pixel_values": tiles, "image_sizes": torch.tensor([[size, 2 * size]])}
            return inputs, 3 * side**2 + side
        case "smolvlm" | "idefics3":
            return {"pixel_values": picture[None]}, side**2 // 4
        case "gemma3":
            return {"pixel_values": picture}, 4
    flat = images(16).reshape(16, 96)
    return {"pixel_values": flat, "image_grid_thw": torch.tensor([[1, 4, 4]])}, 4


def result_of(model, size=8):
    kind = model.config.model_type
    if kind in COMPOSITIONS:
        inputs, count = _picture_for(model.config, size)
        ids = torch.cat([WORDS[:, :1], torch.full((1, count), IMAGE_TOKEN), WORDS[:, 1:]], dim=1)
        if kind == "qwen2_5_vl":
            inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).int()
        return model(input_ids=ids, **inputs).logits
    if kind in ("siglip", "siglip2"):
        inputs = patches(images(size)) if kind == "siglip2" else {"pixel_values": images(size)}
        result = model(input_ids=WORDS, **inputs)
        parts = (result.image_embeds, result.text_embeds, result.logits_per_image)
        return torch.cat([each.flatten() for each in parts])
    result = model(images(size)) if hasattr(model.config, "patch_size") else model(WORDS)
    return result.get("logits", result.get("pooler_output", result[0]))

"""Folders as timm and open_clip save and load them, and the pixels that each library prepares."""

import json
from pathlib import Path

import numpy as np
import open_clip
import timm
import transformers
from PIL import Image
from safetensors.torch import save_file

from tests.support.models import frozen, randomised

SMALL = {"img_size": 8, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 3}
# Twice as wide as high, since the libraries round the centre of an odd crop differently.
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), "u1")).resize(
    (600, 300), Image.Resampling.BICUBIC
)


def from_timm(folder="out"):
    return frozen(timm.create_model(f"local-dir:{folder}", pretrained=True))


def timm_folder(name="vit_tiny_patch16_224", folder="in", labels=None, **arguments):
    model = randomised(timm.create_model(name, **{"num_classes": 5} | SMALL | arguments))
    config = {"label_names": labels} if labels else {}
    timm.models.save_for_hf(model, folder, config, safe_serialization=True)
    return from_timm(folder)


def timms_pixels(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PICTURE)[None]


def transformers_pixels(folder):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor(PICTURE, return_tensors="pt").pixel_values


def from_open_clip(folder="out"):
    return frozen(open_clip.create_model(f"local-dir:{folder}"))


def saved_by_open_clip(model, config, pixels, folder="in"):
    Path(folder).mkdir()
    save_file(randomised(model).state_dict(), f"{folder}/open_clip_model.safetensors")
    whole = {"model_cfg": config, "preprocess_cfg": pixels}
    Path(folder, "open_clip_config.json").write_text(json.dumps(whole))
    return from_open_clip(folder)


def open_clips_pixels(folder):
    return open_clip.create_model_and_transforms(f"local-dir:{folder}")[2](PICTURE)[None]

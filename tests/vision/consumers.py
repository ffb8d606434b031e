"""One ViT in each library, with the way to its final tokens and its logits."""

from dataclasses import dataclass
from functools import partial

import mmpretrain.models
import mmseg.models
import timm
import torchvision
import transformers
from mmengine.registry import DefaultScope
from torch import nn


@dataclass(frozen=True)
class Shape:
    image: int = 16
    patch: int = 4
    width: int = 24
    depth: int = 2
    heads: int = 3
    classes: int = 5
    epsilon: float = 1e-6


def new_timm(shape, **options):
    return timm.models.VisionTransformer(
        **{
            "img_size": shape.image,
            "patch_size": shape.patch,
            "embed_dim": shape.width,
            "depth": shape.depth,
            "num_heads": shape.heads,
            "num_classes": shape.classes,
            "norm_layer": partial(nn.LayerNorm, eps=shape.epsilon),
            **options,
        }
    )


def new_hf(shape):
    config = transformers.ViTConfig(
        image_size=shape.image,
        patch_size=shape.patch,
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_hidden_layers=shape.depth,
        num_attention_heads=shape.heads,
        num_labels=shape.classes,
        layer_norm_eps=shape.epsilon,
    )
    return transformers.ViTForImageClassification(config)


def new_torchvision(shape, **options):
    model = torchvision.models.VisionTransformer(
        *(shape.image, shape.patch, shape.depth, shape.heads, shape.width, 4 * shape.width),
        num_classes=shape.classes or 1,
        norm_layer=partial(nn.LayerNorm, eps=shape.epsilon),
        **options,
    )
    if not shape.classes:
        model.heads.head = nn.Identity()
    return model


def new_mmseg(shape, **options):
    with DefaultScope.overwrite_default_scope("mmseg"):
        return mmseg.models.VisionTransformer(
            img_size=shape.image,
            patch_size=shape.patch,
            embed_dims=shape.width,
            num_layers=shape.depth,
            num_heads=shape.heads,
            norm_cfg={"type": "LN", "eps": shape.epsilon},
            output_cls_token=True,
            **{"patch_bias": True, "final_norm": True, **options},
        )


def new_mmpretrain(shape, head=(), **options):
    backbone = {
        "type": "VisionTransformer",
        "arch": {
            "embed_dims": shape.width,
            "num_layers": shape.depth,
            "num_heads": shape.heads,
            "feedforward_channels": 4 * shape.width,
        },
        "img_size": shape.image,
        "patch_size": shape.patch,
        "norm_cfg": {"type": "LN", "eps": shape.epsilon},
        **options,
    }
    head = {"type": "VisionTransformerClsHead", "in_channels": shape.width, **dict(head)}
    head = head | {"num_classes": shape.classes} if shape.classes else None
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        return mmpretrain.models.ImageClassifier(backbone, head=head)


def _torchvision_token(model, images):
    heads, model.heads = model.heads, nn.Identity()
    token = model(images)
    model.heads = heads
    return token


NEW = {
    "timm": new_timm,
    "hf": new_hf,
    "torchvision": new_torchvision,
    "mmseg": new_mmseg,
    "mmpretrain": new_mmpretrain,
}
CLASS_TOKEN = {
    "timm": lambda model, images: model.forward_features(images)[:, 0],
    "hf": lambda model, images: model.vit(images).last_hidden_state[:, 0],
    "torchvision": _torchvision_token,
    "mmseg": lambda model, images: model(images)[-1][1],
    "mmpretrain": lambda model, images: model.backbone(images)[-1],
}


def logits(model, images):
    result = model(images)
    return getattr(result, "logits", result)

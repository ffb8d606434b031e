"""timm's config.json: the name of an architecture, and `model_args` that change what it implies."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamvit.dialects.configs import (
    SHARED_ACTIVATIONS,
    Config,
    Configs,
    Stated,
    check_gaps,
    get,
    known,
    ratio_of,
    section,
    without,
)
from streamvit.dialects.configs.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Preprocessing,
    numbers,
    sides,
)
from streamvit.dialects.table import Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models.model import Facts, Model, square_or_pair

CARRIED = "timm_config"

# The width and the heads of timm's ViTs, by their names. The first to match counts.
_SIZES = {
    r"vit_base_patch\d+_plus_": (896, 14),
    r"vit_base_patch16_gap_224": (768, 16),
    r"vit_giant_.*(dinov2|tipsv2|radio)": (1536, 24),
    r"vit_huge_plus_.*dinov3": (1280, 20),
    r"vit_7b_.*dinov3": (4096, 32),
    r"(vit|deit)_tiny_": (192, 3),
    r"vit_(xsmall|d?p?wee)_": (256, 4),
    r"vit_d?little_": (320, 5),
    r"(vit|deit3?|flexivit)_small": (384, 6),
    r"(vit|deit3)_mediumd?_": (512, 8),
    r"vit_betwixt_": (640, 10),
    r"(vit|deit3?|flexivit)_base": (768, 12),
    r"vit_so150m2_": (832, 13),
    r"vit_so150m_": (896, 14),
    r"(vit|deit3|flexivit|eva)_large|vit_intern300m_": (1024, 16),
    r"vit_so400m_": (1152, 16),
    r"(vit|deit3)_huge_": (1280, 16),
    r"vit_giant_": (1408, 16),
    r"vit_giantopt_": (1536, 16),
    r"vit_gigantic_": (1664, 16),
    r"test_vit2?$": (64, 2),
    r"test_vit[34]$": (96, 3),
}
# The arguments that a name implies, and that the tensors do not show.
_IMPLIED: dict[str, dict[str, Any]] = {
    r"_gap_|_rpn_|^eva_|^test_vit[24]": {"global_pool": "avg"},
    r"_siglip_\d|_map_|^test_vit3": {"global_pool": "map"},
    r"^test_vit3": {"pool_include_prefix": True},
    r"_quickgelu_": {"act_layer": "quick_gelu"},
    r"(base_patch32|so400m_patch16|giantopt_patch16)_siglip|large_patch16_siglip.*512": {
        "act_layer": "gelu_tanh"
    },
    r"giant_.*(dinov2|tipsv2)": {"act_layer": "silu"},
    r"_dinov3": {"global_pool": "avg", "rope_temperature": 100},
    r"(plus|7b)_.*dinov3": {"swiglu_mlp": True},
    r"_rpn_": {"block_fn": "ResPostBlock"},
}
# Their names start alike, and they are other classes: rotary, with relative positions, or hybrids.
_OTHER_CLASSES = re.compile(
    r"_(rope|pe|s?relpos|mci|r\d*|resnet\w+?|dinov3|eupe|lingbot|sapiens2)(_|$)"
)
_DINOV3 = "_dinov3"
_DISTILLED = "_distilled_"
_CLIP = "_clip_"  # These and DINOv3 have an epsilon of 1e-5, which no argument in JSON can set.
_EPSILON = "layer_norm_eps"  # Our own field, which timm passes over.
_OWN_LAYERS = ("block_fn", "attn_layer", "mlp_layer", "embed_layer", "embed_norm_layer")
# As in DINOv3. No other library has a setting for these.
_ROTATION = {
    "use_rot_pos_emb": True,
    "rope_type": "dinov3",
    "rope_rotate_half": True,
    "rope_grid_offset": 0,
    "rope_grid_indexing": "ij",
    "use_post_norm": False,
}
_UNDERSTOOD = re.compile(
    r"(img|patch)_size|in_chans|num_(classes|heads)|embed_dim|depth|mlp_ratio|global_pool"
    r"|(qkv|proj)_bias|(qk|pre|final|fc)_norm|init_values|class_token|pos_embed|no_embed_class"
    r"|reg_tokens|pool_include_prefix|(act|norm)_layer|dynamic_img_(size|pad)|\w*drop\w*|\w+_init"
    r"|num_reg_tokens|swiglu_(mlp|align_to)|rope_(temperature|\w+_coords)|use_fc_norm"
)
_FITS = {"center": "shortest", "squash": "squash", "border": "longest"}
_POOLINGS = {"": "none"}


def recognise(config: Config) -> bool:
    name = config.get("architecture")
    is_named = isinstance(name, str) and ("_" in name or "pretrained_cfg" in config)
    return is_named and config.get("model_type") in (None, "timm_wrapper")


def read(config: Config, table: Table) -> Stated | None:
    if table.family.kind != "vision":
        return None
    stated = read_tower(config, "rope_theta" in table.facts)
    is_distilled = _DISTILLED in config["architecture"]
    if not stated.defaults or is_distilled == ("distillation_token" in table.family.slots):
        return stated
    return replace(stated, others={config["architecture"]: table.family.name})


def read_tower(config: Config, is_rotary: bool = False) -> Stated:
    """Of the classes that rotate Q and K, only DINOv3 is known."""
    name = config["architecture"].partition(".")[0]
    if _DINOV3 not in name if is_rotary else _OTHER_CLASSES.search(name):
        raise Error(
            f"The config says that this is timm's {name}, which streamvit does not know. Only "
            "with its names unchanged, and so without --target, can it be converted."
        )
    sizes = _sizes_of(name)
    pixels = section(config, "pretrained_cfg") or config  # The oldest form has no such section.
    given = section(config, "model_args")
    arguments: dict[str, Any] = {"act_layer": "gelu", "global_pool": "token"} if sizes else {}
    for pattern, implied in _IMPLIED.items():
        arguments |= implied if sizes and re.search(pattern, name) else {}
    # timm saves the model's pooling at the top, though it does not read it there.
    for source in (config, pixels):
        arguments |= known({"global_pool": get(source, "global_pool", str)})
    arguments |= known(given)

    activation = "silu" if arguments.get("swiglu_mlp") else get(arguments, "act_layer", str)
    base = get(arguments, "rope_temperature", int, float)
    size = sides(given.get("img_size") or (get(pixels, "input_size", list) or [])[1:])
    facts = {
        CARRIED: config,
        "width": given.get("embed_dim"),
        "depth": given.get("depth"),
        "heads": given.get("num_heads"),
        "channels": given.get("in_chans"),
        "image_size": size and square_or_pair(*size),
        "activation": "silu" if activation == "swish" else activation,
        "epsilon": get(config, _EPSILON, float) or (_built_epsilon(name, given) if sizes else None),
        "rope_theta": base and float(base),  # transformers refuses a whole number.
        "pooling": _pooling(arguments),
        "timm_options": ", ".join(_options(arguments)) or None,
        "labels": _labels(config) or _labels(pixels),
        "preprocessing": _preprocessing(pixels),
    }
    unknown = [
        f"the argument {key!r}"
        for key in given
        if key not in (*_OWN_LAYERS, *_ROTATION) and not _UNDERSTOOD.fullmatch(key)
    ]
    if sizes is None:
        return Stated(known(facts), unknown=[f"the architecture {name!r}", *unknown])
    # A model that was tuned on the mean has a norm after it, unlike its base.
    presences = (
        {"pool_norm.weight": bool(given.get("fc_norm"))} if facts["pooling"] == "token" else {}
    )
    return Stated(known(facts), {"width": sizes[0], "heads": sizes[1]}, presences, unknown)


def _sizes_of(name: str) -> tuple[int, int] | None:
    return next((each for pattern, each in _SIZES.items() if re.match(pattern, name)), None)


def _built_epsilon(name: str, arguments: Config) -> float:
    return 1e-5 if (_CLIP in name or _DINOV3 in name) and "norm_layer" not in arguments else 1e-6


def _pooling(arguments: Config) -> str | None:
    pooling = get(arguments, "global_pool", str)
    is_of_all = pooling == "avg" and arguments.get("pool_include_prefix")
    return "avg_all" if is_of_all else _POOLINGS.get(pooling, pooling)


def _options(arguments: Config) -> list[str]:
    """Those that no other library has."""
    keys = [key for key in _OWN_LAYERS if key in arguments]
    keys += [key for key, usual in _ROTATION.items() if arguments.get(key, usual) != usual]
    if arguments.get("act_layer", "gelu") not in (*SHARED_ACTIVATIONS, "swish"):
        keys.append("act_layer")
    if not re.fullmatch(r"(?i)layer_?norm(fp32)?", str(arguments.get("norm_layer", "layernorm"))):
        keys.append("norm_layer")
    if arguments.get("global_pool") not in ("avg", "token") and arguments.get(
        "pool_include_prefix"
    ):
        keys.append("pool_include_prefix")
    return [f"{key}={arguments[key]!r}" for key in keys]


def _labels(config: Config) -> tuple[str, ...] | None:
    names = get(config, "label_names", list, dict) or config.get("labels")
    if isinstance(names, dict):  # Some numbers have no name.
        count = get(config, "num_classes", int) or 0
        names = [names.get(str(n), f"LABEL_{n}") for n in range(min(count, 100 * len(names)))]
    return tuple(map(str, names)) if names and isinstance(names, list) else None


def _preprocessing(pixels: Config) -> Preprocessing | None:
    if not pixels.keys() & {"mean", "std", "crop_pct", "interpolation"}:
        return None
    return Preprocessing(
        numbers(pixels, "mean", IMAGENET_MEAN),
        numbers(pixels, "std", IMAGENET_STD),
        get(pixels, "interpolation", str) or "bicubic",
        _FITS.get(get(pixels, "crop_mode", str), "shortest"),
        max(get(pixels, "crop_pct", int, float) or 0.875, 0.01),
    )


def write(model: Model, table: Table, before: Facts, ledger: Ledger) -> Configs:
    """`model_args` state all that the tensors show, so they fit under any architecture's name."""
    carried: Config = model.facts.get(CARRIED, {})
    if carried and _sizes_of(carried["architecture"]) is None:
        return {"config.json": _of_another_class(carried, model, before, ledger)}
    steps: Preprocessing | None = model.facts.get("preprocessing")
    if steps and steps.size and "positions" not in model.headers:  # It takes any size.
        model = model.knowing({"image_size": square_or_pair(*steps.size)})
    check_gaps(model, ["heads", "image_size"])
    epsilon = model.facts.get("epsilon", table.facts["epsilon"])
    arguments = dict(section(carried, "model_args")) | arguments_for(model)
    name = _architecture_for(model, epsilon)
    if carried and (_DISTILLED in name) == (_DISTILLED in carried["architecture"]):
        name = carried["architecture"]
    ledger.warn(*_unstated(model, arguments) if not carried else ())
    if "block.0.gate.weight" in model.headers:
        arguments.pop("act_layer", None)

    classes = model.classes
    arguments |= {"num_classes": classes} if "num_classes" in arguments else {}
    config = {key: each for key, each in carried.items() if model.labels or "label" not in key}
    config |= {"architecture": name, "num_classes": classes, "num_features": model.facts["width"]}
    config |= {"global_pool": arguments["global_pool"], "model_args": arguments}
    config["pretrained_cfg"] = _pixels(model, carried, ledger) | {"num_classes": classes}
    if model.labels and not carried:
        config["label_names"] = list(model.labels)
    if epsilon != (built := _built_epsilon(name, arguments)):
        config[_EPSILON] = epsilon
        ledger.warn(
            f"The source's epsilon is {epsilon}, and timm builds this folder's model with {built}. "
            f"Pass norm_layer=partial(nn.LayerNorm, eps={epsilon}) to create_model. config.json "
            "records the value for the way back."
        )
    return {"config.json": config}


def _unstated(model: Model, arguments: Config) -> Iterator[str]:
    """What a new config leaves out, or guesses."""
    for option in filter(None, model.facts.get("timm_options", "").split(", ")):
        if option.partition("=")[0] not in arguments:
            yield f"The source has {option}, and this folder's config has not. Add it by hand."
    if "positions" not in model.headers and arguments["global_pool"] == "avg":
        yield (
            "The source does not state its pooling, and timm's DINOv3 averages the patches. If it "
            "took the class token, pass global_pool='token' to create_model."
        )


def _architecture_for(model: Model, epsilon: float) -> str:
    """One that has what no argument in JSON can set."""
    if "positions" not in model.headers:
        return f"vit_base_patch16{_DINOV3}"
    if "distillation_token" in model.headers:
        return f"deit_base{_DISTILLED}patch16_224"
    if "block.0.gate.weight" in model.headers:
        return "vit_giant_patch14_dinov2"  # It has SwiGLU.
    return f"vit_base_patch16{_CLIP if epsilon == 1e-5 else '_'}224"


def _of_another_class(carried: Config, model: Model, before: Facts, ledger: Ledger) -> Config:
    """It may take other arguments, so it gets only those that the conversion has changed."""
    check_gaps(model, ["image_size"])
    arguments, classes = dict(section(carried, "model_args")), {"num_classes": model.classes}
    if "depth" in arguments:
        arguments["depth"] = model.facts["depth"]
    if "img_size" in arguments or model.facts["image_size"] != before.get("image_size"):
        arguments["img_size"] = model.facts["image_size"]
    arguments |= classes if "num_classes" in arguments else {}
    pixels = _pixels(model, carried, ledger) | classes
    return {**carried, **classes, "model_args": arguments, "pretrained_cfg": pixels}


def arguments_for(model: Model) -> dict[str, Any]:
    facts, has = model.facts, model.headers.__contains__
    pooling = facts.get("pooling", model.implied_pooling(""))
    is_gated, is_rotary = has("block.0.gate.weight"), not has("positions")
    mlp_width = facts["mlp_width"] * (2 if is_gated and not is_rotary else 1)
    arguments = {
        "img_size": facts["image_size"],
        "patch_size": facts["patch_size"],
        "in_chans": facts["channels"],
        "embed_dim": facts["width"],
        "depth": facts["depth"],
        "num_heads": facts["heads"],
        "mlp_ratio": ratio_of(mlp_width, facts["width"]),
        "qkv_bias": has("block.0.q.bias"),
    }
    if is_rotary:
        return arguments | {
            "num_reg_tokens": facts["registers"] if has("registers") else 0,
            "swiglu_mlp": is_gated,
            "swiglu_align_to": 1,  # With any alignment, the gate is a tensor of its own.
            "rope_temperature": facts["rope_theta"],
            "global_pool": "" if pooling == "none" else pooling,
        }
    arguments |= {
        "qk_norm": has("block.0.q_norm.weight"),
        "init_values": 1e-5 if has("block.0.scale1") else None,
        "class_token": has("class_token"),
        "reg_tokens": facts["registers"] if has("registers") else 0,
        "no_embed_class": facts["prefix_rows"] == 0,
        "pre_norm": has("pre_norm.weight"),
        "fc_norm": has("pool_norm.weight"),
        "global_pool": {"none": "", "avg_all": "avg"}.get(pooling, pooling),
        "act_layer": facts.get("activation", "gelu"),
    }
    if pooling.startswith("avg") and pooling != "avgmax":
        arguments["pool_include_prefix"] = pooling == "avg_all"
    return arguments


def _pixels(model: Model, carried: Config, ledger: Ledger) -> dict[str, Any]:
    size = sides(model.facts["image_size"]) or ()
    shape = {"input_size": [model.facts["channels"], *size], "fixed_input_size": True}
    if own := section(carried, "pretrained_cfg"):
        own = own if model.labels else without(own, "label_names", "label_descriptions")
        return without(own, "test_input_size", "pool_size", "global_pool") | shape
    # timm finds these layers by name, to load the model for other classes or channels.
    heads = ["head", "head_dist"] if "distillation_token" in model.headers else "head"
    shape |= {"first_conv": "patch_embed.proj", "classifier": heads}
    steps: Preprocessing | None = model.facts.get("preprocessing")
    if steps is None:
        ledger.warn(
            "The source does not state its preprocessing, so timm will take ImageNet's mean and "
            "deviation. Give the model's own folder with --config."
        )
        return shape
    ledger.warn(*steps.warnings)
    if steps.size and steps.size != size:
        method = "" if "registers" in model.headers else " --resize bicubic"  # As in transformers.
        ledger.warn(
            f"The source prepares pictures of {steps.size}, and timm's model takes only those of "
            f"its positions, {size}. For the former, add --image-size "
            f"{steps.size[0]}x{steps.size[1]}{method}."
        )
    return shape | {
        "interpolation": steps.interpolation,
        "crop_pct": steps.crop,
        "crop_mode": next(mode for mode, fit in _FITS.items() if fit == steps.fit),
        "mean": list(steps.mean),
        "std": list(steps.std),
    }

"""timm's config.json: the name of an architecture, and `model_args` that change what it implies."""

import re
from dataclasses import replace
from typing import Any

from streamvit.dialects.configs import Config, Stated, get, known, section, timm_names, without
from streamvit.dialects.configs.check import check_gaps
from streamvit.dialects.configs.preprocessing import Preprocessing, sides, stated_in
from streamvit.dialects.settings import SHARED_ACTIVATIONS, is_close
from streamvit.dialects.table import Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models.model import Facts, Model, square_or_pair

CARRIED = "timm_config"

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
    is_distilled = timm_names.is_distilled(config["architecture"])
    if not stated.defaults or is_distilled == ("distillation_token" in table.family.slots):
        return stated
    return replace(stated, others={config["architecture"]: table.family.name})


def read_tower(config: Config, has_rope: bool = False) -> Stated:
    name = config["architecture"].partition(".")[0]
    if timm_names.is_another_class(name, has_rope=has_rope):
        raise Error(
            f"The config says that this is timm's {name}, which streamvit does not know. Only "
            "with its names unchanged, and so without --target, can it be converted."
        )
    sizes = timm_names.sizes_of(name)
    pixels = section(config, "pretrained_cfg") or config  # The oldest form has no such section.
    given = section(config, "model_args")
    arguments = timm_names.implied_by(name) if sizes else {}
    # timm saves the model's pooling at the top, though it does not read it there.
    for source in (config, pixels):
        arguments |= known({"global_pool": get(source, "global_pool", str)})
    arguments |= known(given)

    activation = "silu" if arguments.get("swiglu_mlp") else get(arguments, "act_layer", str)
    base = get(arguments, "rope_temperature", int, float)
    built_epsilon = timm_names.epsilon_of(name, given) if sizes else None
    size = sides(given.get("img_size") or (get(pixels, "input_size", list) or [])[1:])
    facts = {
        CARRIED: config,
        "width": given.get("embed_dim"),
        "depth": given.get("depth"),
        "heads": given.get("num_heads"),
        "channels": given.get("in_chans"),
        "image_size": size and square_or_pair(*size),
        "activation": "silu" if activation == "swish" else activation,
        "epsilon": get(config, _EPSILON, float) or built_epsilon,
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
    has_norm = bool(given.get("fc_norm"))
    presences = {"pool_norm.weight": has_norm} if facts["pooling"] == "token" else {}
    return Stated(known(facts), {"width": sizes[0], "heads": sizes[1]}, presences, unknown)


def _pooling(arguments: Config) -> str | None:
    pooling = get(arguments, "global_pool", str)
    is_of_all = pooling == "avg" and arguments.get("pool_include_prefix")
    return "avg_all" if is_of_all else _POOLINGS.get(pooling, pooling)


def _options(arguments: Config) -> list[str]:
    """List the arguments that change the model, and that no other library has."""
    keys = [key for key in _OWN_LAYERS if key in arguments]
    keys += [key for key, usual in _ROTATION.items() if arguments.get(key, usual) != usual]
    if arguments.get("act_layer", "gelu") not in (*SHARED_ACTIVATIONS, "swish"):
        keys.append("act_layer")
    if not re.fullmatch(r"(?i)layer_?norm(fp32)?", str(arguments.get("norm_layer", "layernorm"))):
        keys.append("norm_layer")
    is_usual_pooling = arguments.get("global_pool") in ("avg", "token")
    if arguments.get("pool_include_prefix") and not is_usual_pooling:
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
    fit = _FITS.get(get(pixels, "crop_mode", str), "shortest")
    crop = max(get(pixels, "crop_pct", int, float) or 0.875, 0.01)
    return stated_in(pixels, fit, crop, is_clip=False)


def write(model: Model, table: Table, before: Facts, ledger: Ledger) -> dict[str, Config]:
    """Write config.json, with `model_args` that fit under any architecture's name."""
    carried: Config = model.facts.get(CARRIED, {})
    if carried and timm_names.sizes_of(carried["architecture"]) is None:
        return {"config.json": _of_another_class(carried, model, before, ledger)}
    steps: Preprocessing | None = model.facts.get("preprocessing")
    if steps and steps.size and "positions" not in model.headers:  # It takes any size.
        model = model.knowing({"image_size": square_or_pair(*steps.size)})
    check_gaps(model, ["heads", "image_size"])
    epsilon = model.facts.get("epsilon", table.facts["epsilon"])
    arguments = dict(section(carried, "model_args")) | arguments_for(model)
    name = timm_names.name_for(model, epsilon)
    own = carried.get("architecture")
    if own and timm_names.is_distilled(own) == timm_names.is_distilled(name):
        name = own
    if not carried:
        _remark_on_new(model, arguments, ledger)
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
    if epsilon != (built := timm_names.epsilon_of(name, arguments)):
        config[_EPSILON] = epsilon
        advice = (
            f"The source's epsilon is {epsilon}, and timm builds this folder's model with {built}. "
            f"Pass norm_layer=partial(nn.LayerNorm, eps={epsilon}) to create_model. config.json "
            "records the value for the way back."
        )
        if is_close(epsilon, built):
            ledger.warn(advice)
        else:
            ledger.doubt("lost-settings", advice)
    return {"config.json": config}


def _remark_on_new(model: Model, arguments: Config, ledger: Ledger) -> None:
    """Enter what a new config leaves out, or guesses."""
    for option in filter(None, model.facts.get("timm_options", "").split(", ")):
        if option.partition("=")[0] not in arguments:
            ledger.doubt(
                "lost-settings", f"The source has {option}, and this folder's config would not."
            )
    if "positions" not in model.headers and arguments["global_pool"] == "avg":
        ledger.warn(
            "The source does not state its pooling, and timm's DINOv3 averages the patches. If it "
            "took the class token, pass global_pool='token' to create_model."
        )


def _of_another_class(carried: Config, model: Model, before: Facts, ledger: Ledger) -> Config:
    """Update the config of an unknown class, with only the arguments that have changed."""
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
    is_gated, has_rope = has("block.0.gate.weight"), not has("positions")
    mlp_width = facts["mlp_width"] * (2 if is_gated and not has_rope else 1)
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
    if has_rope:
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


def ratio_of(size: int, whole: int) -> float:
    """Divide such that `int(whole * ratio)` gives `size` back, as a plain quotient may not."""
    return size / whole if int(whole * (size / whole)) == size else (size + 0.5) / whole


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

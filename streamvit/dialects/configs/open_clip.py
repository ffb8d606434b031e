"""open_clip_config.json, or one of the bare model configs that open_clip ships."""

import re
from typing import Any

from streamvit.dialects.configs import Config, GapError, Stated, get, known, section, timm, without
from streamvit.dialects.configs.check import check_gaps
from streamvit.dialects.configs.model_types import LEGACY_EOS
from streamvit.dialects.configs.preprocessing import Preprocessing, sides, stated_in
from streamvit.dialects.table import Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.models.family import Family
from streamvit.models.model import Facts, Model, square_or_pair, within

CARRIED = "open_clip_config"

_DEFAULTS = {"vision.width": 768, "vision.head_width": 64, "text.width": 512, "text.heads": 8}
_SCOPES = {"contrastive": "", "vision": "vision.", "text": "text."}
# No other library has these.
_OPTIONS = ("no_causal_mask", "use_pad_mask", "embed_cls", "scaled_cosine_attn")
# Those that we read, that the tensors show, or that leave a tower's function alone.
_UNDERSTOOD = re.compile(
    r"layers|width|heads|head_width|mlp_ratio|(patch|image|vocab)_size|context_length|pool_type"
    r"|final_ln_after_pool|(act|norm)_kwargs|(pad|bos|eos)_id|ls_init_value|patch_dropout|no_ln_pre"
    r"|pos_embed_type|output_tokens|proj_(type|bias)|(hf|timm|tokenizer|tiktoken|attn_pooler)_\w+"
)
_SIGLIP_TEXT = {
    "no_causal_mask": True,
    "proj_bias": True,
    "pool_type": "last",
    "hf_tokenizer_name": ".",  # With any name here, it takes the tokenizer in the folder.
    "tokenizer_kwargs": {"clean": "canonicalize"},
}
_POOLINGS = {"tok": "token"}


def recognise(config: Config) -> bool:
    return "model_cfg" in config or "vision_cfg" in config


def read(config: Config, table: Table) -> Stated | None:
    if (scope := _SCOPES.get(table.family.kind)) is None:
        return None
    whole = section(config, "model_cfg") or config
    vision, text = section(whole, "vision_cfg"), section(whole, "text_cfg")
    pooling = get(vision, "pool_type", str) or "tok"
    if pooling.startswith("avg") and vision.get("final_ln_after_pool"):
        pooling += "_before_norm"
    size = sides(vision.get("image_size"))
    of_vision = {
        "head_width": vision.get("head_width"),
        "embedding_width": whole.get("embed_dim"),
        "image_size": size and square_or_pair(*size),
        "pooling": _POOLINGS.get(pooling, pooling),
    }
    of_text = {"heads": text.get("heads"), "pooling": get(text, "pool_type", str) or "argmax"}
    if of_text["pooling"] == "eos":
        of_text["eos_token"] = text.get("eos_id")
        if text.get("eos_id") == LEGACY_EOS:
            of_text["open_clip_options"] = "pool_type='eos' at the id 2"

    facts = known({CARRIED: config if "model_cfg" in config else {"model_cfg": config}})
    of_vision, of_text = _tower(vision, whole) | of_vision, _tower(text, whole) | of_text
    defaults, unknown = dict(_DEFAULTS), list[str]()
    if trunk := _trunk(vision):
        shown = without(trunk.facts, timm.CARRIED, "preprocessing")
        of_vision = {"image_size": of_vision["image_size"]} | known(shown)
        defaults = without(defaults, "vision.width", "vision.head_width")
        defaults |= known(trunk.defaults, "vision.")
        unknown += trunk.unknown
    of_vision["preprocessing"] = _preprocessing(config)
    if _sees_all(table.family):
        of_text["open_clip_options"] = ", ".join(_options(text, {"no_causal_mask": True})) or None
    facts |= known(of_vision, "vision.") | known(of_text, "text.")
    unknown += [
        f"the setting {key!r}"
        for key, value in (*vision.items(), *text.items())
        if value and key not in _OPTIONS and not _UNDERSTOOD.fullmatch(key)
    ]
    return Stated(within(scope, facts), within(scope, defaults), unknown=unknown)


def _trunk(vision: Config) -> Stated | None:
    """Read the settings of a tower that timm builds, if it is one."""
    if not (name := get(vision, "timm_model_name", str)):
        return None
    pooling = vision.get("timm_pool", "avg")
    arguments = {**section(vision, "timm_model_kwargs"), "global_pool": pooling}
    return timm.read_tower({"architecture": name, "model_args": arguments})


def _sees_all(family: Family) -> bool:
    """Is its text tower SigLIP's, where no token is hidden from another?"""
    return any(name.endswith("projection_bias") for name in family.slots)


def _options(tower: Config, usual: Config) -> list[str]:
    given = {key: bool(tower.get(key)) for key in _OPTIONS}
    return [f"{key}={value}" for key, value in given.items() if value != usual.get(key, False)]


def _tower(tower: Config, whole: Config) -> dict[str, Any]:
    is_tanh = section(tower, "act_kwargs").get("approximate") == "tanh"
    plain = "gelu_tanh" if is_tanh else "gelu"
    return {
        "width": tower.get("width"),
        "depth": tower.get("layers"),
        "activation": "quick_gelu" if whole.get("quick_gelu") else plain,
        "epsilon": get(section(tower, "norm_kwargs"), "eps", float) or 1e-5,
        "open_clip_options": ", ".join(_options(tower, {})) or None,
    }


def _preprocessing(config: Config) -> Preprocessing | None:
    if "model_cfg" not in config:
        return None
    pixels = section(config, "preprocess_cfg")
    mode = get(pixels, "resize_mode", str)
    return stated_in(pixels, mode if mode in ("squash", "longest") else "shortest", is_clip=True)


def write(model: Model, table: Table, before: Facts, ledger: Ledger) -> dict[str, Config]:
    if not model.family.has("text"):
        raise GapError("both towers, since open_clip builds no lone one from a folder.")
    check_gaps(model, ["vision.heads", "text.heads", "vision.image_size"])
    vision, text = within("vision.", model.facts), within("text.", model.facts)
    is_siglip = _sees_all(model.family)
    own_towers = [text] if is_siglip else [vision, text]
    is_quick = {tower.get("activation") == "quick_gelu" for tower in own_towers}
    if len(is_quick) > 1:
        raise Error(
            "One tower has quick GELU and the other has not, and open_clip has one setting for "
            "both. Choose another target."
        )

    carried: Config = model.facts.get(CARRIED, {})
    whole = section(carried, "model_cfg")
    vision_cfg = (_by_timm if is_siglip else _vision)(model, section(whole, "vision_cfg"))
    text_cfg = _sizes(model, "text.", section(whole, "text_cfg"))
    text_cfg |= {"heads": text["heads"], "vocab_size": text["vocabulary"]}
    text_cfg["context_length"] = text["tokens"]
    if not carried and text.get("pooling") == "eos":
        text_cfg |= {"pool_type": "eos", "eos_id": text["eos_token"]}
    towers = {"vision_cfg": vision_cfg, "text_cfg": text_cfg, "quick_gelu": True in is_quick}
    width = text["embedding_width"] if is_siglip else vision["embedding_width"]
    model_cfg = {**whole, "embed_dim": width, **towers}
    if is_siglip and not carried:
        model_cfg |= {"custom_text": True, "init_logit_bias": -10}
        text_cfg |= _SIGLIP_TEXT

    pixels = without(section(carried, "preprocess_cfg"), "size")
    pixels = pixels or _pixels(vision.get("preprocessing"), ledger)
    return {"open_clip_config.json": {**carried, "model_cfg": model_cfg, "preprocess_cfg": pixels}}


def _vision(model: Model, carried: Config) -> dict[str, Any]:
    sizes = {key: model.of_tower(key) for key in ("head_width", "image_size", "patch_size")}
    return _sizes(model, "vision.", carried) | sizes


def _by_timm(model: Model, carried: Config) -> dict[str, Any]:
    """Configure a tower that timm builds, with arguments that fit any architecture's name."""
    own = timm.arguments_for(model.part("vision."))
    arguments = {**section(carried, "timm_model_kwargs"), **own}
    fields = {"timm_pool": arguments.pop("global_pool"), "timm_proj": "none"}
    fields |= {"image_size": model.of_tower("image_size"), "timm_model_kwargs": arguments}
    return {"timm_model_name": "vit_base_patch16_siglip_224", **carried, **fields}


def _sizes(model: Model, scope: str, carried: Config) -> dict[str, Any]:
    facts = within(scope, model.facts)
    tower = without(carried, "act_kwargs", "norm_kwargs")
    tower |= {"layers": facts["depth"], "width": facts["width"]}
    tower["mlp_ratio"] = timm.ratio_of(facts["mlp_width"], facts["width"])
    has_scales = f"{scope}block.0.scale1" in model.headers
    if has_scales or "ls_init_value" in tower:
        tower["ls_init_value"] = tower.get("ls_init_value") or 1e-5 if has_scales else None
    if facts.get("activation") == "gelu_tanh":
        tower["act_kwargs"] = {"approximate": "tanh"}
    if facts.get("epsilon", 1e-5) != 1e-5:
        tower["norm_kwargs"] = {"eps": facts["epsilon"]}
    return tower


def _pixels(steps: Preprocessing | None, ledger: Ledger) -> dict[str, Any]:
    if steps is None:
        ledger.warn(
            "The source does not state its preprocessing, so open_clip will take OpenAI's. Give "
            "the model's own folder with --config."
        )
        return {}
    ledger.warn(*steps.warnings)
    is_held = steps.interpolation in ("bilinear", "bicubic")
    if steps.crop != 1 or not is_held:
        ledger.warn(f"open_clip cannot resize pictures as the source does ({steps}).")
    return {
        "mean": list(steps.mean),
        "std": list(steps.std),
        "interpolation": steps.interpolation if is_held else "bicubic",
        "resize_mode": steps.fit,
    }

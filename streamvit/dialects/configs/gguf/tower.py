"""The keys of an mmproj: a tower, its projector, and how a picture becomes pixels."""

from collections.abc import Callable
from math import isqrt

from streamvit.dialects.configs import (
    Config,
    Documents,
    get,
    positive,
    preprocessing,
    section,
    value_error,
)
from streamvit.dialects.configs.gguf import ARCHITECTURE, Keys, refuse
from streamvit.dialects.configs.transformers import CARRIED
from streamvit.dialects.table import Table
from streamvit.errors import UsageError
from streamvit.ledger import Ledger
from streamvit.models.model import Model, within

_COUNTS = {
    "embedding_length": "width",
    "feed_forward_length": "mlp_width",
    "block_count": "depth",
    "attention.head_count": "heads",
    "patch_size": "patch_height",
}
_QWEN = "qwen2.5vl_merger"
# llama.cpp builds these into Qwen2.5-VL's tower, and its picture has no fixed size.
_QWEN_FIELDS = {
    "window_size": 112,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "hidden_act": "silu",
}
_QWEN_FACTS = {"image_size": 560, "epsilon": 1e-6, "activation": "silu"}


def keys_of(model: Model, table: Table, documents: Documents, ledger: Ledger) -> Keys:
    projector = table.facts["gguf_projector"]
    facts = within("vision.", model.facts) | (_QWEN_FACTS if projector == _QWEN else {})
    if not facts.keys() >= {CARRIED, "heads", "epsilon", "activation", "image_size"}:
        raise UsageError("An mmproj needs the tower's settings. Give its config with --config.")
    for fact in ("patch_size", "image_size"):
        if type(facts[fact]) is not int:
            refuse(fact, facts[fact])
    # It would take the file for an old one, in which the MLP's two matrices have swapped names.
    if facts["mlp_width"] == facts["width"]:
        refuse("tower, with an MLP as wide as itself, and a width", facts["width"])

    keys: Keys = {key: facts[fact] for key, fact in _COUNTS.items()}
    keys |= {"image_size": facts["image_size"], "projection_dim": model.facts["language.width"]}
    keys["attention.layer_norm_epsilon"] = positive(facts, "epsilon", float)
    keys |= _statistics(model, projector, ledger)
    keys |= _PROJECTORS[projector](model, preprocessing.image_processor(documents.processors) or {})
    return {
        ARCHITECTURE: "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": projector,
        # With neither, it is quick GELU.
        "clip.use_gelu": facts["activation"] in ("gelu", "gelu_tanh"),
        "clip.use_silu": facts["activation"] == "silu",
        **{f"clip.vision.{key}": value for key, value in keys.items()},
    }


def _statistics(model: Model, projector: str, ledger: Ledger) -> Keys:
    if steps := model.facts.get("vision.preprocessing"):
        mean, std = steps.mean, steps.std
    else:
        is_openai = projector == _QWEN or "vision.class_token" in model.headers
        mean, std = (
            (preprocessing.OPENAI_MEAN, preprocessing.OPENAI_STD) if is_openai else [[0.5] * 3] * 2
        )
        ledger.warn(
            f"The source does not say how it prepares pictures, so the mmproj has the usual mean "
            f"{list(mean)} and deviation {list(std)}. Give the model's folder with --config."
        )
    if (channels := model.facts["vision.channels"]) != 3 or not len(mean) == len(std) == 3:
        refuse("number of channels", channels if channels != 3 else len(mean))
    return {
        "image_mean": [float(each) for each in mean],
        "image_std": [float(each) for each in std],
    }


def _llava(model: Model, processor: Config) -> Keys:
    # llama.cpp drops the first token if there is a class token, and otherwise none.
    strategy = model.facts.get("feature_tokens")
    if strategy != ("default" if "vision.class_token" in model.headers else "full"):
        refuse("vision_feature_select_strategy", strategy)
    given, states = model.facts["feature_layer"], range(model.depth("vision.") + 1)
    try:
        layers = [states[each] for each in (given if isinstance(given, list) else [given])]
    except (IndexError, TypeError):
        raise value_error("vision_feature_layer", given) from None
    width = len(layers) * model.facts["vision.width"]
    if layers != sorted(set(layers)) or width != model.facts["projector.input_width"]:
        refuse("vision_feature_layer", given)
    return {"feature_layer": layers}


def _smolvlm(model: Model, processor: Config) -> Keys:
    side = isqrt(model.facts["merged_width"] // model.facts["vision.width"])
    tile = model.facts["vision.image_size"]
    size = (
        section(processor, "size")
        if processor.get("do_image_splitting", True)
        else {"longest_edge": tile}
    )
    return {
        "projector.scale_factor": side,
        "preproc_image_size": positive(size, "longest_edge", int, 4 * tile),
    }


def _gemma3(model: Model, processor: Config) -> Keys:
    tokens, side = positive(model.facts, "pooled_tokens", int), model.facts["vision.grid"][0]
    if isqrt(tokens) ** 2 != tokens or side % isqrt(tokens):
        refuse("mm_tokens_per_image", tokens)
    return {"projector.scale_factor": side // isqrt(tokens)}


def _qwen(model: Model, processor: Config) -> Keys:
    fields, depth = model.facts[f"vision.{CARRIED}"], model.depth("vision.")
    for key, usual in _QWEN_FIELDS.items():
        if fields.get(key, usual) != usual:
            refuse(f"tower's {key}", fields[key])
    stated = get(fields, "fullatt_block_indexes", list) or [7, 15, 23, 31]
    full = [block for block in range(depth) if block in stated]
    period = full[0] + 1 if full else depth + 1
    if full != list(range(period - 1, depth, period)):
        refuse("fullatt_block_indexes", stated)
    return {"n_wa_pattern": period}


_PROJECTORS: dict[str, Callable[[Model, Config], Keys]] = {
    "mlp": _llava,
    "idefics3": _smolvlm,
    "gemma3": _gemma3,
    _QWEN: _qwen,
}

"""The keys of an mmproj: a tower, its projector, and how a picture becomes pixels."""

from functools import partial
from math import isqrt

from streamvit.dialects.configs import get, gguf, positive, preprocessing, section, value_error
from streamvit.dialects.configs.gguf import Algorithm, Entry, Keys, Subject, refuse
from streamvit.dialects.configs.transformers import CARRIED
from streamvit.dialects.fit import Fit
from streamvit.errors import UsageError
from streamvit.ledger import Ledger
from streamvit.models.model import within


def keys_of(fit: Fit, ledger: Ledger) -> Keys:
    """Make the keys of the model's tower, for the projector that the target's table names."""
    model, projector = fit.model, fit.table.facts["gguf_projector"]
    architecture = gguf.architecture_named(f"clip {projector}")
    facts = within("vision.", model.facts) | architecture.get("facts", {})
    if not facts.keys() >= {CARRIED, "heads", "epsilon", "activation", "image_size"}:
        raise UsageError("An mmproj needs the tower's settings. Give its config with --config.")
    for fact in ("patch_size", "image_size"):
        if type(facts[fact]) is not int:
            refuse(fact, facts[fact])
    # It would take the file for an old one, in which the MLP's two matrices have swapped names.
    if facts["mlp_width"] == facts["width"]:
        refuse("tower, with an MLP as wide as itself, and a width", facts["width"])

    algorithms = {
        "statistics": Algorithm(partial(_statistics, ledger)),
        "feature-layers": Algorithm(_feature_layers),
        "tiles": Algorithm(partial(_tiles, fit)),
        "pooling": Algorithm(_pooling),
        "window-period": Algorithm(_window_period),
    }
    subject = Subject(model, {**model.facts, **facts}, facts[CARRIED])
    keys = gguf.write_keys(architecture, subject, algorithms)
    return {
        gguf.ARCHITECTURE: "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": projector,
        # With neither, it is quick GELU.
        "clip.use_gelu": facts["activation"] in ("gelu", "gelu_tanh"),
        "clip.use_silu": facts["activation"] == "silu",
        **{f"clip.vision.{key}": value for key, value in keys.items()},
    }


def _statistics(ledger: Ledger, entry: Entry, subject: Subject) -> Keys:
    """State the pixels' mean and deviation, or with a warning the usual ones."""
    if steps := subject.facts.get("preprocessing"):
        mean, std = steps.mean, steps.std
    else:
        is_openai = entry.get("default") == "openai" or _has_class_token(subject)
        mean, std = (
            (preprocessing.OPENAI_MEAN, preprocessing.OPENAI_STD) if is_openai else [[0.5] * 3] * 2
        )
        ledger.warn(
            f"The source does not say how it prepares pictures, so the mmproj has the usual mean "
            f"{list(mean)} and deviation {list(std)}. Give the model's folder with --config."
        )
    if (channels := subject.facts["channels"]) != 3 or not len(mean) == len(std) == 3:
        refuse("number of channels", channels if channels != 3 else len(mean))
    return {"image_mean": [*map(float, mean)], "image_std": [*map(float, std)]}


def _has_class_token(subject: Subject) -> bool:
    return "vision.class_token" in subject.model.headers


def _feature_layers(entry: Entry, subject: Subject) -> Keys:
    """List the blocks whose results the projector takes."""
    # llama.cpp drops the first token if there is a class token, and otherwise none.
    facts, strategy = subject.facts, subject.facts.get("feature_tokens")
    if strategy != ("default" if _has_class_token(subject) else "full"):
        refuse("vision_feature_select_strategy", strategy)
    given, states = facts["feature_layer"], range(facts["depth"] + 1)
    try:
        layers = [states[each] for each in (given if isinstance(given, list) else [given])]
    except (IndexError, TypeError):
        raise value_error("vision_feature_layer", given) from None
    width = len(layers) * facts["width"]
    if layers != sorted(set(layers)) or width != facts["projector.input_width"]:
        refuse("vision_feature_layer", given)
    return {"feature_layer": layers}


def _tiles(fit: Fit, entry: Entry, subject: Subject) -> Keys:
    """State how many patches make a token's side, and a picture's size before it is cut up."""
    processor = preprocessing.image_processor(fit.source.documents.processors) or {}
    tile, is_cut = subject.facts["image_size"], processor.get("do_image_splitting", True)
    size = section(processor, "size") if is_cut else {"longest_edge": tile}
    return {
        "projector.scale_factor": isqrt(subject.facts["merged_width"] // subject.facts["width"]),
        "preproc_image_size": positive(size, "longest_edge", int, 4 * tile),
    }


def _pooling(entry: Entry, subject: Subject) -> Keys:
    """State the side of the squares of patches that are averaged."""
    tokens, side = positive(subject.facts, "pooled_tokens", int), subject.facts["grid"][0]
    if isqrt(tokens) ** 2 != tokens or side % isqrt(tokens):
        refuse("mm_tokens_per_image", tokens)
    return {"projector.scale_factor": side // isqrt(tokens)}


def _window_period(entry: Entry, subject: Subject) -> Keys:
    """State after how many blocks one sees the whole picture."""
    stated = get(subject.fields, "fullatt_block_indexes", list) or entry.get("default", [])
    depth = subject.facts["depth"]
    full = [block for block in range(depth) if block in stated]
    period = full[0] + 1 if full else depth + 1
    if full != list(range(period - 1, depth, period)):
        refuse("fullatt_block_indexes", stated)
    return {"n_wa_pattern": period}

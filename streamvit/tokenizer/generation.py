"""generation_config.json: where `generate` stops and how it samples, and a GGUF's keys for that."""

from collections.abc import Set
from typing import Any

import numpy as np

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.formats.gguf import Metadata
from streamvit.tokenizer.from_gguf import id_in
from streamvit.tokenizer.stops import FIELD, GENERATION, ids_in, in_generate

_KEY = "general.sampling."
# By key: the field and the key's type. transformers has only the first five of the fields. The
# others are those that llama.cpp's gguf-py/gguf/metadata.py reads.
_SAMPLING: dict[str, tuple[str, type]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
    **{key: (key, np.int32) for key in ("penalty_last_n", "mirostat")},
    **{key: (key, float) for key in ("xtc_probability", "xtc_threshold")},
    **{key: (key, float) for key in ("mirostat_tau", "mirostat_eta")},
    "sequence": ("sequence", str),
}
_OF_DRAWING = {"temperature", "top_k", "top_p", "min_p"}  # They count only with `do_sample`.
_TOKENS = {"bos": "bos_token_id", "eos": FIELD, "padding": "pad_token_id"}


def sampling_keys(side: SideFiles) -> Metadata:
    """Make a GGUF's keys for the sampling that generation_config.json asks for."""
    config = dict(side.document(GENERATION))
    config.setdefault("repetition_penalty", config.get("penalty_repeat"))
    if config.get("do_sample") is False:
        config["temperature"] = 0  # Which makes llama.cpp greedy.
    return {
        _KEY + key: kind(config[field])
        for key, (field, kind) in _SAMPLING.items()
        if _fits(config.get(field), kind)
    }


def _fits(value: object, kind: type) -> bool:
    if kind is str:
        return isinstance(value, str)
    return isinstance(value, int | float | np.integer) and bool(-(2**31) < value < 2**31)


def stopping_at(side: SideFiles, ids: Set[int]) -> Config:
    """Return the generation config with these ids among its stops, or make one that has them."""
    if GENERATION in side.entries or GENERATION in side.written:
        config = dict(side.document(GENERATION))
        config.pop("_from_model_config", None)  # With it, transformers 4 may go by config.json.
    else:
        config = _sampling_of(side.metadata)
        for role, key in _TOKENS.items():
            given = [*ids_in(side.config, key), id_in(side.metadata, role)][0]
            config |= {} if given is None else {key: given}
    stops = [*dict.fromkeys([*(in_generate(side) or ids_in(config, FIELD)), *sorted(ids)])]
    return config | ({FIELD: stops if len(stops) > 1 else stops[0]} if stops else {})


def _sampling_of(metadata: Metadata) -> dict[str, Any]:
    config = {
        field: np.array(kind(metadata[_KEY + key])).item()
        for key, (field, kind) in _SAMPLING.items()
        if _fits(metadata.get(_KEY + key), kind)
    }
    if config.get("temperature", 1) <= 0:
        rest = {field: each for field, each in config.items() if field not in _OF_DRAWING}
        return {"do_sample": False, **rest}
    if "top_k" in config:  # Both take 0 for no limit, and only llama.cpp a number below that.
        config["top_k"] = max(config["top_k"], 0)
    return {"do_sample": True, **config} if config.keys() & _OF_DRAWING else config

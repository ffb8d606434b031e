"""A quantizer's settings: where a source states them, and whether streamvit knows them all."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger

REMEDY = "Convert the model that it was made from, or leave --dequantize out."

_KEYS = ("quantization_config", "compression_config", "quantization")  # The last is MLX's.
# Older releases have their settings in a file of their own.
_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_FOR_SOME_LAYERS = ("dynamic", "config_groups", "quantized_layers")  # Each by a name or a pattern.
# Their models round even floats as they run, and were trained so.
_ROUNDING_METHODS = ("bitnet", "fp_quant")
_STEPS = ("rotation", "location")  # The forms that are about the forward pass.


def read(side: SideFiles) -> Config:
    """Read the settings of the quantizer's own file, and over them those of the config."""
    stated = _in_config(side.config)
    if any(each != stated[0] for each in stated):
        raise Error(f"The parts of {side.config_path} are quantized in different ways. {REMEDY}")
    return {key: value for each in (*_in_files(side), *stated) for key, value in each.items()}


def are_in(side: SideFiles) -> bool:
    return bool(_in_config(side.config) or _FILES.keys() & side.entries.keys())


def _in_config(config: Config) -> list[Config]:
    return [_unnested(node[key]) for node in _nodes(config) for key in _KEYS if _states(node, key)]


def _in_files(side: SideFiles) -> list[Config]:
    present = ((name, method) for name, method in _FILES.items() if name in side.entries)
    return [{"quant_method": method, **_unnested(side.document(name))} for name, method in present]


def _nodes(config: Config) -> list[Config]:
    inner = (node for key, node in config.items() if isinstance(node, dict) and key not in _KEYS)
    return [config, *inner]


def _states(node: Config, key: str) -> bool:
    """Does this key hold settings? A model with a codebook may mean others by the vaguer keys."""
    value = node.get(key)
    return isinstance(value, dict) and (
        key == _KEYS[0] or not {"quant_method", "bits"}.isdisjoint(value)
    )


def _unnested(settings: Config) -> Config:
    """Lift the settings that ModelOpt's file has one level down. Some configs copy that file."""
    if not isinstance(inner := settings.get("quantization"), dict):
        return settings
    outer = {key: value for key, value in settings.items() if key != "quantization"}
    return {"quant_method": "modelopt", **outer, **inner}


def method_of(settings: Config) -> str:
    """Return the quant_method, which MLX and some releases of ModelOpt leave out."""
    is_mlx, is_modelopt = {"bits", "group_size"} <= settings.keys(), "quant_algo" in settings
    unnamed = "modelopt" if is_modelopt else "mlx" if is_mlx else ""
    return str(settings.get("quant_method") or unnamed).lower()


def stated_method(config: Config) -> str | None:
    """Name the method of a config's quantization_config for a message, if it has one."""
    for node in _nodes(config):
        if _states(node, _KEYS[0]):
            method = str(node[_KEYS[0]].get("quant_method"))
            return method if re.fullmatch(r"(?!None)[\w-]{1,40}", method) else _KEYS[0]
    return None


def leaves(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield each key of some settings with its value, at any depth."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield str(key), value
        if isinstance(value, dict | list):
            yield from leaves(value)


def field_of(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def check(source: Checkpoint, settings: Config, methods: Collection[str], ledger: Ledger) -> None:
    """Refuse a method or a form that streamvit cannot dequantize, and doubt an unknown setting."""
    if (method := method_of(settings)) not in methods:
        known = ", ".join(filter(None, methods))
        raise Error(
            f"{source.name} has the quant_method {method!r:.60}, and streamvit knows {known}. "
            + REMEDY
        )
    keys, forms = _known(method)
    if form := next(_other_forms(settings, forms), None):
        raise Error(
            f"{source.name} is {method} with {form}, which streamvit cannot dequantize. {REMEDY}"
        )
    layers = {tensor.name.rpartition(".")[0] for tensor in source.tensors}
    if unknown := listing(dict.fromkeys(_unknown(settings, {*keys, *forms}, layers))):
        ledger.doubt(
            "quantizer-setting",
            f"{source.name} is quantized with {unknown}, which streamvit does not know. If that "
            "changes what a layer computes, the floats are another model.",
        )


def step_at_run_time(side: SideFiles) -> str | None:
    """Find a setting by which a loader adds a step to the forward pass, even with float weights."""
    for settings in (*_in_config(side.config), *_in_files(side)):
        if (method := method_of(settings)) in _ROUNDING_METHODS:
            return f"quant_method={method!r}"
        steps = {key: values for key, values in _known(method)[1].items() if key in _STEPS}
        if step := next(_other_forms(settings, steps), None):
            return step
    return None


@cache
def _tables() -> Mapping[str, Any]:
    return tomllib.loads((files(__package__) / "settings.toml").read_text("utf-8"))


def _known(method: str) -> tuple[list[str], dict[str, Sequence[str]]]:
    """Return a method's harmless keys and its forms. One without a name may be any."""
    own = _tables().get(method, {})
    others = ["any", *own.get("extends", ())] if method else _tables()
    tables = [*(_tables()[name] for name in others), own]
    keys = [key for table in tables for key in table.get("known", ())]
    forms = (table.get("forms", {}) for table in tables if method)
    return keys, {key: values for each in forms for key, values in each.items()}


def _other_forms(settings: Config, forms: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for key, value in leaves(settings):
        if value and key in forms and str(value).lower() not in forms[key]:
            yield f"{key}={value!r:.60}"


def _unknown(settings: Any, known: Collection[str], layers: Collection[str]) -> Iterator[str]:
    """Yield the keys that are set and not known, in the settings and in those of single layers."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key in layers or "." in key or (key == "weights" and key in known):
            yield from _unknown(value, known, ())
        elif key not in known and value:
            yield key[:60]
        elif key in _FOR_SOME_LAYERS and isinstance(value, dict):
            for own in value.values():
                yield from _unknown(own, known, ())


def removed_from(side: SideFiles) -> SideFiles:
    """Return the side files of the same model in floats."""
    names = [*_FILES, "quantization_config.json"]
    return side.edited(_without_settings).without(names, "the output has floats")


def _without_settings(config: Config) -> Config:
    gone = {_KEYS[0], "_pre_quantization_dtype", *(key for key in _KEYS if _states(config, key))}
    return {
        key: _without_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in gone
    }

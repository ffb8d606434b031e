"""Settings: what a model's config says of its function, and the tensors do not show.

Each form of config is one module here, with an entry in `registry`. It reads its settings as facts
of the canonical model, so any config can describe any dialect's tensors. It also leaves itself
among those facts, so that a target with the same form can carry it whole.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from streamvit.errors import ConfigError, UsageError
from streamvit.ledger import Ledger
from streamvit.models.model import Facts, Model

Config = Mapping[str, Any]
Configs = Mapping[str, Config]  # By file name.
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Documents:
    """What a source has beside its weights."""

    name: str = "config.json"
    config: Config = field(default_factory=dict)
    processors: Configs = field(default_factory=dict)  # transformers' files on preprocessing.
    is_supplied: bool = False  # The config is from --config, and not the source's own.
    # Gives the config in transformers' form. A job that needs no model must not fail at that.
    translated: Callable[[], Config] = dict


@dataclass(frozen=True)
class Stated:
    """What a config says of one family of models."""

    facts: Facts = field(default_factory=dict)
    defaults: Facts = field(default_factory=dict)  # What its library takes where it is silent.
    presences: Mapping[str, bool] = field(default_factory=dict)  # Of canonical tensors.
    unknown: Sequence[str] = ()  # What streamvit cannot interpret, and so only carry whole.
    # The types that it names, each with the other family that the tensors make.
    others: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Translation:
    """A form of config that is only read, and then as one of transformers."""

    recognise: Callable[[Config], bool]
    translate: Callable[[Config], Config]
    losses: Callable[[Config], list[str]]  # A sentence for each setting that it cannot translate.
    bears_on_parts: bool = True  # Those settings also matter to one part of the model alone.
    facts: Callable[[Config], Facts] = lambda config: {}  # That the translation does not show.
    # The files that transformers needs besides those written, for what the config has said.
    companions: Callable[[Config, Configs, Model, Ledger], Configs] = lambda *given: {}


class GapError(UsageError):
    """A config cannot be written. The message completes "It needs ..."."""


def get(config: Config, key: str, *types: type) -> Any:
    """Get a field that must be of one of these types, or None where it is absent or null."""
    value = config.get(key)
    if value is None or type(value) in types:
        return value
    raise value_error(key, value)


def positive(
    config: Config, key: str, kind: Callable[[Any], Number], default: float | None = None
) -> Number:
    return as_positive(key, default if config.get(key) is None else config[key], kind)


def as_positive(key: str, value: Any, kind: Callable[[Any], Number]) -> Number:
    """Check that a field's value, or one of its list, is above zero and within 32 bits."""
    if type(value) in (int, float) and 0 < value < 1 << 31 and kind(value) == value:
        return kind(value)
    raise value_error(key, value)


def value_error(key: str, value: object) -> ConfigError:
    return ConfigError(f"The config's {key} cannot be {value!r:.60}. Correct it.")


def section(config: Config, key: str) -> Config:
    return get(config, key, dict) or {}


def without(config: Config, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def known(facts: Facts, scope: str = "") -> dict[str, Any]:
    return {scope + fact: value for fact, value in facts.items() if value is not None}

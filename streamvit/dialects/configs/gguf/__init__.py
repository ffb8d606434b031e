"""GGUF's keys, written and read by the table of architectures in `tables/gguf.toml`.

Here they are plain data. A list of floats whose key ends in `.weight` is stored as a tensor.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from streamvit.dialects.catalogue import built_in_library
from streamvit.dialects.configs import Config, as_positive, model_types, positive
from streamvit.dialects.settings import objection
from streamvit.errors import Error, UsageError
from streamvit.models.model import Facts, Model

Keys = dict[str, Any]
Entry = Mapping[str, Any]  # The table's, for a key or an architecture. docs/gguf.md explains them.

ARCHITECTURE = "general.architecture"


@dataclass(frozen=True)
class Subject:
    """What keys are written from: a model, and the facts and the config of one of its parts."""

    model: Model
    facts: Facts
    fields: Config


@dataclass(frozen=True)
class Algorithm:
    """What an entry names with `by`. `read` takes the entry, all keys, and the config so far."""

    write: Callable[[Entry, Subject], Keys] = lambda entry, subject: {}
    read: Callable[[Entry, Keys, Config], Config] = lambda entry, keys, config: {}
    keys: tuple[str, ...] = ()  # Those that it reads, besides the entry's own.


def architecture_named(name: object) -> Entry:
    """Look up an architecture, with all that it includes. It is empty for an unknown name."""
    sections = built_in_library().documents["gguf"]["architectures"]
    own, whole = sections.get(str(name), {}), dict[str, Any]()
    for section in (*(sections[each] for each in own.get("include", ())), own):
        whole = _merged(whole, section)
    return whole


def _merged(base: Any, own: Any) -> Any:
    if isinstance(base, dict) and isinstance(own, dict):
        return base | {key: _merged(base.get(key), each) for key, each in own.items()}
    return own


def write_keys(architecture: Entry, subject: Subject, algorithms: Mapping[str, Algorithm]) -> Keys:
    """Run the table forwards, in its order. Refuse a model that llama.cpp would run otherwise."""
    required = architecture.get("stated", {})
    for field, value in (architecture.get("fixed", {}) | required).items():
        given = subject.fields.get(field)
        if (given or False) != value and (given is not None or field in required):
            refuse(field, given or False)
    keys: Keys = {}
    for key, entry in architecture["keys"].items():
        if entry.get("only_read") or ("when" in entry and entry["when"] not in subject.facts):
            continue
        if entry.keys() & {"fact", "field"} and (value := _value(entry, subject)) is not None:
            keys[key] = value
        if "by" in entry:
            keys |= algorithms[entry["by"]].write(entry, subject)
    return keys


def _value(entry: Entry, subject: Subject) -> object:
    """Take a key's value from its fact or else its field. None leaves the key out."""
    kind = float if entry.get("real") else int
    if "fact" in entry:
        fact = entry["fact"] if entry["fact"] in subject.facts else entry.get("or", entry["fact"])
        if fact not in subject.facts:
            raise unstated_error(fact.replace("_", " "))
        return positive(subject.facts, fact, kind)
    value = subject.fields.get(entry["field"], entry.get("default"))
    if "only" in entry:
        return value if value is entry["only"] else None
    if not value and entry.get("optional"):
        return None
    if value is None:
        refuse(entry["field"], None)
    return as_positive(entry["field"], value, kind)


def read_keys(
    architecture: Entry, keys: Keys, besides: Config, algorithms: Mapping[str, Algorithm]
) -> Config:
    """Run the table backwards, for a config of transformers that also has the fields `besides`."""
    entries = architecture["keys"].items()
    plain = {
        entry["field"]: keys[key]
        for key, entry in entries
        if "field" in entry and "only" not in entry and keys.get(key)
    }
    first = {field: plain[field] for field in architecture.get("order", ()) if field in plain}
    config = {"model_type": besides["model_type"], **first, **plain, **besides}
    for key, entry in entries:
        if "only" in entry and keys.get(key) is entry["only"]:
            config[entry["field"]] = entry["only"]
        if "by" in entry:
            config |= algorithms[entry["by"]].read(entry, keys, config)
    for usual, own in model_types.definition_of(config).get("spellings", {}).items():
        if usual in config:
            config[own] = config.pop(usual)
    config |= architecture.get("stated", {})
    return config | {field: config.get(field) for field in architecture.get("nulls", ())}


def unstated_error(what: str) -> UsageError:
    return UsageError(
        f"A GGUF needs the model's {what}, which the weights do not show. Give the model's config "
        "with --config."
    )


def refuse(setting: str, value: object) -> NoReturn:
    raise Error(objection("llama.cpp", f"{setting} of {value!r:.100}"))

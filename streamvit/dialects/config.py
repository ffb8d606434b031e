"""config.json, read and written through a table's template.

In a template, "{width}" stands for a fact, and "{has block.0.q.bias}" for a tensor's presence.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from streamvit.dialects.table import Table
from streamvit.models.model import QUOTED_FACT, Model
from streamvit.models.positions import ASK_FOR_GRID
from streamvit.tensor.dtypes import DType

Config = Mapping[str, Any]
Field = tuple[str, ...]

_PRESENCE = re.compile(r"\{has ([\w.]+)\}")
_DTYPE_FIELDS = ("dtype", "torch_dtype")


def stated(table: Table, config: Config) -> Iterator[tuple[str, Any]]:
    """The facts in a config. Of several fields for one switch, one that is on wins."""
    values: dict[str, list[Any]] = {}
    for path, fact in _facts(table):
        if (value := _field(config, path)) is not None:
            values.setdefault(fact, []).append(table.meant(fact, value))
    for fact, found in values.items():
        yield fact, next(filter(None, found), found[0])


def gaps(model: Model, table: Table) -> Iterator[str]:
    """What a new config needs and the weights do not show, each with its remedy."""
    unknown = [fact for _, fact in _facts(table) if fact not in model.facts]
    if scopes := [fact.removesuffix("heads") for fact in unknown if re.search(r"\bheads$", fact)]:
        main = model.family.tower or ""
        example = ",".join("N" if scope == main else f"{scope[:-1]}=N" for scope in scopes)
        yield f"the number of heads, which the weights do not show. Give it with --heads {example}."
    if any(fact.endswith("image_size") for fact in unknown):
        yield f"the image size, and the source's grid is not square. {ASK_FOR_GRID}"


def new_config(model: Model, table: Table) -> Config:
    return _overlaid({}, _rendered(model, table))


def is_for(config: Config, model: Model, table: Table) -> bool:
    """Is the config of the type that the table would write?"""
    model_type = _rendered(model, table).get(("model_type",))
    return model_type is not None and config.get("model_type") == model_type


def updated(config: Config, model: Model, table: Table, known: Model) -> Config:
    """The source's config, with only what differs from the facts that were `known` from it.

    A config may leave a field out to mean its default, so nothing else is filled in.
    """
    before = _rendered(known, table)
    changes = {
        path: value
        for path, value in _rendered(model, table).items()
        if path == ("architectures",) or before.get(path) != value
    }
    return _overlaid(config, changes)


def in_dtype(config: Config, dtype: DType | None) -> Config:
    """transformers loads weights in the dtype that a config, or one of its parts', names."""
    parts = [(), *((key,) for key, value in config.items() if isinstance(value, dict))]
    paths = [(*part, field) for part in parts for field in _DTYPE_FIELDS]
    return _overlaid(config, {path: str(dtype) for path in paths if dtype and _field(config, path)})


def _facts(table: Table) -> Iterator[tuple[Field, str]]:
    for path, leaf in table.config.items():
        if fact := QUOTED_FACT.fullmatch(str(leaf)):
            yield path, fact[1]


def _rendered(model: Model, table: Table) -> dict[Field, Any]:
    """The template's fields, but for those whose facts are not known."""
    facts = {**table.facts, **model.facts}
    fields = {}
    for path, leaf in table.config.items():
        if presence := _PRESENCE.fullmatch(str(leaf)):
            fields[path] = presence[1] in model.headers
        elif not (fact := QUOTED_FACT.fullmatch(str(leaf))):
            fields[path] = leaf
        elif fact[1] in facts:
            fields[path] = table.spelled(fact[1], facts[fact[1]])
    return fields


def _overlaid(config: Config, fields: Mapping[Field, Any]) -> Config:
    result = dict(config)
    for (*parents, last), value in fields.items():
        node = result
        for key in parents:
            node[key] = dict(node[key]) if isinstance(node.get(key), dict) else {}
            node = node[key]
        node[last] = value
    return result


def _field(config: Any, path: Field) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config

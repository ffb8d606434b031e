"""A table's template of config.json, read and filled in.

In a template, "{width}" stands for a fact, and "{has block.0.q.bias}" for a tensor's presence.
"""

import re
from collections.abc import Mapping
from typing import Any

from streamvit.dialects.configs import Config
from streamvit.dialects.table import Table
from streamvit.models.model import QUOTED_FACT, Model

Field = tuple[str, ...]

_PRESENCE = re.compile(r"\{has ([\w.]+)\}")


def facts_in(config: Config, table: Table) -> dict[str, Any]:
    """Read the facts that a config states. Of several fields for one, a true value wins."""
    values: dict[str, list[Any]] = {}
    for path, fact in blanks(table).items():
        if (value := field_of(config, path)) is not None:
            values.setdefault(fact, []).append(table.meant(fact, value))
    return {fact: next(filter(None, found), found[0]) for fact, found in values.items()}


def blanks(table: Table, *, presences: bool = False) -> dict[Field, str]:
    """Find the fields that stand for a fact, or else for a presence, each with the name in it."""
    form = _PRESENCE if presences else QUOTED_FACT
    matches = ((path, form.fullmatch(str(leaf))) for path, leaf in table.config.items())
    return {path: match[1] for path, match in matches if match}


def filled(model: Model, table: Table) -> dict[Field, Any]:
    """Fill in the template's fields, leaving out those whose facts are not known."""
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


def overlaid(config: Config, fields: Mapping[Field, Any]) -> dict[str, Any]:
    result = dict(config)
    for (*parents, last), value in fields.items():
        node = result
        for key in parents:
            node[key] = dict(node[key]) if isinstance(node.get(key), dict) else {}
            node = node[key]
        node[last] = value
    return result


def field_of(config: Any, path: Field) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config

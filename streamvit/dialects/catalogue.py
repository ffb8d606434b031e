"""Load the dialect files in `tables/`. docs/dialects.md describes their syntax."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from streamvit.dialects import patterns
from streamvit.dialects.canonical import Slot, slots_of
from streamvit.dialects.layout import Layout
from streamvit.dialects.rules import Aside, Note, Rule, Table
from streamvit.errors import Error

Document = Mapping[str, Any]


@dataclass(frozen=True)
class Dialect:
    is_target: bool
    tables: Mapping[str, Table]  # By model.


@cache
def dialects() -> Mapping[str, Dialect]:
    entries = sorted((files(__package__) / "tables").iterdir(), key=lambda entry: entry.name)
    documents = {
        entry.name.removesuffix(".toml"): tomllib.loads(entry.read_text("utf-8"))
        for entry in entries
        if entry.name.endswith(".toml")
    }
    return {name: build_dialect(name, documents) for name in documents}


def targets() -> list[str]:
    return [name for name, dialect in dialects().items() if dialect.is_target]


def build_dialect(name: str, documents: Mapping[str, Document]) -> Dialect:
    document = documents[name]
    tables = {model: _table(name, model, documents) for model in document["models"]}
    return Dialect(document.get("target", True), tables)


def _table(dialect: str, model: str, documents: Mapping[str, Document]) -> Table:
    section = documents[dialect]["models"][model]
    entries: list[Rule | Aside] = []
    for pattern, into, value in _flatten(dialect, section, documents):
        try:
            entries += _entries(pattern, into, value, slots_of(model))
        except Error as error:
            raise Error(f"In the {dialect} dialect's rule for {pattern!r}, {error}.") from None
    return Table(
        dialect,
        model,
        rules=[entry for entry in entries if isinstance(entry, Rule)],
        asides=[entry for entry in entries if isinstance(entry, Aside)],
        facts=section.get("facts", {}),
        config=section.get("config", {}),
        notes=[Note(**note) for note in section.get("notes", [])],
    )


def _flatten(
    dialect: str, section: Document, documents: Mapping[str, Document]
) -> Iterator[tuple[str, str, Document]]:
    """Each rule, with its whole pattern and the prefix of its canonical names."""
    for inclusion in section.get("include", []):
        owner = inclusion.get("from", dialect)
        part = documents[owner]["parts"][inclusion["part"]]
        for pattern, into, value in _flatten(owner, part, documents):
            yield inclusion.get("under", "") + pattern, inclusion.get("as", "") + into, value
    for pattern, value in section.get("tensors", {}).items():
        yield pattern, "", {"is": value} if isinstance(value, str) else value


def _entries(
    pattern: str, into: str, value: Document, slots: Mapping[str, Slot]
) -> Iterator[Rule | Aside]:
    for action in ("drop", "unmapped", "refuse"):
        if set(value) == {action}:
            yield from (Aside(each, action, value[action]) for [each] in patterns.expand(pattern))
            return
    if set(value) - {"layout", "optional"} not in ({"is"}, {"fuse"}):
        raise Error(f"the keys {', '.join(value)} do not make a rule")

    layout = Layout.parse(value["layout"]) if "layout" in value else None
    members = [into + name for name in value.get("fuse") or [value["is"]]]
    for each, *names in patterns.expand(pattern, *members):
        for name in names:
            if name not in slots:
                raise Error(f"{name!r} is not a canonical tensor")
            if "*" in each or each.count(patterns.INDEX) != name.count(patterns.INDEX):
                raise Error(f"the name cannot be written back from {name!r}")
        yield Rule(each, tuple(slots[name] for name in names), layout, value.get("optional", False))

"""The dialects: those in `tables/`, and a user's recipe, which may extend one or add to all."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from streamvit.dialects.parse import (
    Document,
    NoSuchTensorError,
    build_table,
    check_syntax,
    loose_rules,
)
from streamvit.dialects.table import Aside, Constant, Rule, Table
from streamvit.errors import Error, choose
from streamvit.io.documents import mistakes_in, read_toml
from streamvit.models.family import FAMILIES, family_of
from streamvit.sizes import KIB
from streamvit.tensor.dtypes import BY_NAME, DType

_MOST_BYTES = 256 * KIB
_MOST_MODELS = 32
_LONGEST_LINE = 2048


@dataclass(frozen=True)
class Dialect:
    name: str
    summary: str
    tables: Sequence[Table]  # One for each form of a model. Earlier ones are preferred.
    settings: Mapping[str, Document]
    dtype: DType | None
    wrapper: str | None  # The key that a torch file has its weights under.
    with_prefix: Callable[[str], "Dialect"]  # The same, with this for `{prefix}`.

    @property
    def is_target(self) -> bool:
        return any(table.is_target for table in self.tables)


Catalogue = Mapping[str, Dialect]


@cache
def built_in_documents() -> Mapping[str, Document]:
    entries = sorted((files(__package__) / "tables").iterdir(), key=lambda entry: entry.name)
    return {
        entry.name.removesuffix(".toml"): tomllib.loads(entry.read_text("utf-8"))
        for entry in entries
        if entry.name.endswith(".toml")
    }


@cache
def built_in() -> Catalogue:
    return {name: build_dialect(name, built_in_documents()) for name in built_in_documents()}


def build_dialect(
    name: str, documents: Mapping[str, Document], prefix: str | None = None
) -> Dialect:
    document = documents[name]
    settings = document.get("settings", {})
    if prefix is None:
        prefix = str(settings.get("prefix", {}).get("default", ""))
    return Dialect(
        name,
        document.get("summary", ""),
        [build_table(name, model, documents, prefix) for model in document.get("models", {})],
        settings,
        BY_NAME.get(document.get("dtype", "")),
        document.get("wrapper"),
        partial(build_dialect, name, documents),
    )


def tables_of(catalogue: Catalogue) -> list[Table]:
    return [table for dialect in catalogue.values() for table in dialect.tables]


def targets(catalogue: Catalogue) -> list[str]:
    return [name for name, dialect in catalogue.items() if dialect.is_target]


def with_recipe(path: Path) -> Catalogue:
    """The built-in dialects, and the recipe as one more, named after its file."""
    role = f"The recipe {path}"
    document = read_toml(path, _MOST_BYTES, _LONGEST_LINE, role)
    with mistakes_in(role):
        check_syntax(document)
        if not document.keys() & {"extends", "models", "tensors"}:
            raise Error("it has no [tensors], no [models] and no `extends`")
        if len(document.get("models", {})) > _MOST_MODELS:
            raise Error(f"it has more than {_MOST_MODELS} models")
        return _catalogue(path.stem.lower(), document)


def _catalogue(name: str, document: Document) -> Catalogue:
    loose = _loose_rules(document.get("tensors", {}))
    if not document.keys() & {"extends", "models"}:
        return {other: _with(loose, dialect, first=False) for other, dialect in built_in().items()}

    if name in built_in():
        raise Error(f"{name} is a built-in dialect's name, so the file needs another")
    documents = built_in_documents()
    if "extends" in document:
        document = _merged(document, documents[choose("extends", document["extends"], documents)])
    dialect = build_dialect(name, {**documents, name: document})
    return {name: _with(loose, dialect, first=True), **built_in()}


_Loose = dict[str, list[Rule | Constant | Aside]]


def _loose_rules(tensors: Document) -> _Loose:
    """For each model, those of the rules that fit it."""
    found: _Loose = {model: [] for model in FAMILIES}
    for pattern, value in tensors.items():
        misfits = []
        for model in FAMILIES:
            try:
                found[model] += loose_rules({pattern: value}, family_of(model))
            except NoSuchTensorError as error:
                misfits.append(error)
        if len(misfits) == len(FAMILIES):
            raise Error(f"{misfits[0]}, or of any other model")
    return found


def _with(loose: _Loose, dialect: Dialect, *, first: bool) -> Dialect:
    return replace(
        dialect,
        tables=[_adding(table, loose, first) for table in dialect.tables],
        with_prefix=lambda prefix: _with(loose, dialect.with_prefix(prefix), first=first),
    )


def _adding(table: Table, loose: _Loose, first: bool) -> Table:
    """Rules that come first also write. Otherwise they take only names that the table lacks."""
    entries = loose[table.family.name]
    rules = [entry for entry in entries if isinstance(entry, Rule)]
    return replace(
        table,
        rules=[*rules, *table.rules] if first else table.rules,
        fallbacks=() if first else rules,
        constants=[*table.constants, *(each for each in entries if isinstance(each, Constant))],
        asides=[*(each for each in entries if isinstance(each, Aside)), *table.asides],
    )


def _merged(own: Any, base: Any, key: str = "") -> Any:
    """What the recipe says comes first, and prevails."""
    if isinstance(own, dict) and isinstance(base, dict):
        shared = (
            {} if key == "tensors" else {k: _merged(own[k], base[k], k) for k in own if k in base}
        )
        return {**own, **base, **own, **shared}
    return own + base if key in ("include", "notes") else own

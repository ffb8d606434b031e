"""A user's dialect file, which may extend a built-in one or add rules to them all."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from streamvit.dialects import syntax
from streamvit.dialects.building import NoSuchTensorError, loose_rules
from streamvit.dialects.canonical import MODELS, kind_of
from streamvit.dialects.catalogue import (
    Catalogue,
    Dialect,
    build_dialect,
    built_in,
    built_in_documents,
)
from streamvit.dialects.rules import Aside, Constant, Rule, Table
from streamvit.dialects.syntax import Document
from streamvit.documents import load_document, parse_toml
from streamvit.errors import Error, choose
from streamvit.sizes import KIB
from streamvit.values import parse_path

_MOST_BYTES = 256 * KIB
_MOST_MODELS = 32
_LONGEST_LINE = 2048


def catalogue_with(recipe: str | None) -> Catalogue:
    return built_in() if recipe is None else with_recipe(parse_path("recipe", recipe))


def with_recipe(path: Path) -> Catalogue:
    """The built-in dialects, and the recipe as one more, named after its file."""
    raw = load_document(path, _MOST_BYTES)
    try:
        return _catalogue(path.stem.lower(), _parse(raw))
    except Error as error:
        raise Error(f"The recipe {path} has a mistake: {str(error).removesuffix('.')}.") from None


def _parse(raw: bytes) -> Document:
    document = parse_toml(raw, _LONGEST_LINE)
    syntax.check(document)
    if not document.keys() & {"extends", "models", "tensors"}:
        raise Error("it has no [tensors], no [models] and no `extends`")
    if len(document.get("models", {})) > _MOST_MODELS:
        raise Error(f"it has more than {_MOST_MODELS} models")
    return document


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
    found: _Loose = {model: [] for model in MODELS}
    for pattern, value in tensors.items():
        misfits = []
        for model in MODELS:
            try:
                found[model] += loose_rules({pattern: value}, kind_of(model))
            except NoSuchTensorError as error:
                misfits.append(error)
        if len(misfits) == len(MODELS):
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
    entries = loose[table.kind.name]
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

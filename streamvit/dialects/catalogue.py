"""The dialects: those in `tables/`, and a user's recipe."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files

from streamvit.dialects.building import build_table
from streamvit.dialects.rules import Table
from streamvit.dialects.syntax import Document
from streamvit.dtypes import BY_NAME, DType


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

"""The dialects in `tables/`, each a file or a folder of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files

from streamvit.dialects.parse import Library, Variants
from streamvit.dialects.syntax import Document
from streamvit.dialects.table import Table
from streamvit.io.documents import read_packaged
from streamvit.models.family import Family, built_in_families
from streamvit.tensor.dtypes import BY_NAME, DType


@dataclass(frozen=True)
class Dialect:
    name: str
    summary: str
    tables: Sequence[Table]  # One for each form of a model. Earlier ones are preferred.
    settings: Mapping[str, Document]
    dtype: DType | None
    wrapper: str | None  # The key that a torch file has its weights under.
    instead: str  # What else a user can do, where it cannot hold a language model.
    with_prefix: Callable[[str], "Dialect"]  # The same, with this for `{prefix}`.

    @property
    def is_target(self) -> bool:
        return any(table.is_target for table in self.tables)

    def advice_for(self, family: Family) -> str:
        """To end a refusal with."""
        return f" {self.instead}" if self.instead and family.has("language") else ""

    def edited(self, edit: Callable[[Table], Table]) -> "Dialect":
        return replace(
            self,
            tables=[table.edited(edit) for table in self.tables],
            with_prefix=lambda prefix: self.with_prefix(prefix).edited(edit),
        )


Catalogue = Mapping[str, Dialect]


@cache
def built_in_library() -> Library:
    return Library(read_packaged(files(__package__) / "tables"), built_in_families())


@cache
def built_in() -> Catalogue:
    return {name: build_dialect(name, built_in_library()) for name in built_in_library().documents}


def build_dialect(name: str, library: Library, prefix: str | None = None) -> Dialect:
    document = library.documents[name]
    settings = document.get("settings", {})
    if prefix is None:
        prefix = str(settings.get("prefix", {}).get("default", ""))
    return Dialect(
        name,
        document.get("summary", ""),
        [Variants(name, model, library, prefix)({}) for model in document.get("models", {})],
        settings,
        BY_NAME.get(document.get("dtype", "")),
        document.get("wrapper"),
        document.get("instead", ""),
        partial(build_dialect, name, library),
    )


def tables_of(catalogue: Catalogue) -> list[Table]:
    return [table for dialect in catalogue.values() for table in dialect.tables]


def targets(catalogue: Catalogue) -> list[str]:
    return [name for name, dialect in catalogue.items() if dialect.is_target]

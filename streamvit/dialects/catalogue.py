"""The dialects in `tables/`, each a file or a folder of them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from typing import Any

from streamvit.dialects.parse import Library, Variants
from streamvit.dialects.syntax import Document
from streamvit.dialects.table import Table
from streamvit.io.toml_documents import read_packaged
from streamvit.models.family import Family, built_in_families
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import BY_NAME, DType


@dataclass(frozen=True)
class Dialect:
    name: str
    summary: str
    tables: Sequence[Table]  # One for each form of a model. Earlier ones are preferred.
    settings: Mapping[str, Document]
    dtype: DType | None
    runtime: str  # That needs more than a table can say, and so has a target of its own.
    signs: Document  # They show it, where its names are mostly another's.
    wrapper: str | None  # The key that a torch file has its weights under.
    instead: str  # What else a user can do, where it cannot hold a language model.
    with_prefix: Callable[[str], "Dialect"]  # The same, with this for `{prefix}`.
    is_implied: bool = False  # It is the target, though the user did not name it.

    @property
    def is_target(self) -> bool:
        return any(table.is_target for table in self.tables)

    @property
    def default_settings(self) -> dict[str, Any]:
        return {name: each["default"] for name, each in self.settings.items() if "default" in each}

    def advice_for(self, family: Family) -> str:
        """Say what else a user can do with such a model, to end a refusal with."""
        return f" {self.instead}" if self.instead and family.has("language") else ""

    def edited(self, edit: Callable[[Table], Table]) -> "Dialect":
        return replace(
            self,
            tables=[table.edited(edit) for table in self.tables],
            with_prefix=lambda prefix: self.with_prefix(prefix).edited(edit),
        )


Catalogue = Mapping[str, Dialect]


@dataclass(frozen=True)
class _Tables(Sequence[Table]):
    """A dialect's tables, of which each is built when it is first asked for."""

    models: Sequence[Variants]

    def __len__(self) -> int:
        return len(self.models)

    def __iter__(self) -> Iterator[Table]:
        return (each({}) for each in self.models)

    def __getitem__(self, index: Any) -> Any:
        return _Tables(self.models[index]) if isinstance(index, slice) else self.models[index]({})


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
        _Tables([Variants(name, model, library, prefix) for model in document.get("models", {})]),
        settings,
        BY_NAME.get(document.get("dtype", "")),
        document.get("runtime", ""),
        document.get("signs", {}),
        document.get("wrapper"),
        document.get("instead", ""),
        partial(build_dialect, name, library),
    )


def tables_of(catalogue: Catalogue, tensors: Collection[Tensor] = ()) -> list[Table]:
    """List the tables that the tensors may be of. A dialect with signs comes alone, if at all.

    A recipe's comes without them too, since its own rules may tell it apart.
    """
    shown = [each for each in catalogue.values() if _are_shown(each.signs, tensors)]
    usual = [each for each in catalogue.values() if not (each.signs and each.name in built_in())]
    return [table for dialect in shown or usual for table in dialect.tables]


def _are_shown(signs: Document, tensors: Collection[Tensor]) -> bool:
    ends = tuple(signs.get("channels_last", ()))
    kernels = (each.shape for each in tensors if each.name.endswith(ends)) if ends else ()
    is_named = any(text in each.name for text in signs.get("names", ()) for each in tensors)
    return is_named or any(len(each) > 3 and each[-3] == each[-2] != each[-1] for each in kernels)


def targets(catalogue: Catalogue) -> list[str]:
    return [name for name, dialect in catalogue.items() if dialect.is_target]

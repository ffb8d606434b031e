"""A user's recipe: a dialect of their own, rules to add to every dialect, or rewrites."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from streamvit.dialects.catalogue import Catalogue, build_dialect, built_in, built_in_library
from streamvit.dialects.parse import Library, lacked_by, loose_rules
from streamvit.dialects.rewrite import Rewrite, parse_rewrites
from streamvit.dialects.syntax import Document, check_syntax
from streamvit.dialects.table import Aside, Constant, Rule, Table
from streamvit.errors import Error, choose
from streamvit.io.files import File
from streamvit.io.toml_documents import MistakeError, mistakes_in, read_toml, under
from streamvit.models.family import Families
from streamvit.sizes import KIB

_MOST_BYTES = 256 * KIB
_MOST_MODELS = 32
_LONGEST_LINE = 2048
_OF_A_DIALECT = {"extends", "models", "tensors"}


@dataclass(frozen=True)
class Recipe:
    catalogue: Catalogue  # The built-in dialects, and perhaps one more, named after its file.
    rewrites: Sequence[Rewrite]
    file: File  # As it was when it was read.


def read_recipe(path: Path) -> Recipe:
    role, file = f"The recipe {path}", File.at(path)
    document, text = read_toml(path, _MOST_BYTES, _LONGEST_LINE, role)
    with mistakes_in(role, text):
        check_syntax(document)
        if "architectures" in document:
            raise Error("it has [architectures], which only a built-in dialect may have")
        if runtime := document.get("runtime"):
            with under("runtime"):  # Each target has a built-in dialect that names it.
                known = {d.runtime.lower(): d.runtime for d in built_in().values() if d.runtime}
                document["runtime"] = known[choose("runtime", runtime, known)]
        is_dialect = bool(document.keys() & _OF_A_DIALECT)
        if not (is_dialect or document.get("rewrite")):
            raise Error("it has no [rewrite], no [tensors], no [models] and no `extends`")
        for key in ("models", "families"):
            if len(document.get(key, {})) > _MOST_MODELS:
                raise Error(f"it has more than {_MOST_MODELS} {key}")
        return Recipe(
            _catalogue(path.stem.lower(), document) if is_dialect else built_in(),
            parse_rewrites(document.get("rewrite", {}), str(path), text),
            file,
        )


def _catalogue(name: str, document: Document) -> Catalogue:
    families, loose = _families(document.get("families", {})), document.get("tensors", {})
    _check_loose(loose, families)
    if not document.keys() & {"extends", "models"}:
        edit = partial(_adding, loose, first=False)
        return {other: dialect.edited(edit) for other, dialect in built_in().items()}

    if name in built_in():
        raise Error(f"{name} is a built-in dialect's name, so the file needs another")
    documents = built_in_library().documents
    if "extends" in document:
        with under("extends"):
            base = documents[choose("extends", document["extends"], documents)]
        document = _merged(document, base)
    dialect = build_dialect(name, Library({**documents, name: document}, families))
    # The usual parts are checked as a table is built, and any other only as it is chosen.
    for table in dialect.tables:
        table.best_variant(lambda variant: ())
    return {name: dialect.edited(partial(_adding, loose, first=True)), **built_in()}


def _families(own: Document) -> Families:
    """Add the recipe's families. They prevail, as a later release may take the same name."""
    families = Families({**built_in_library().families.definitions, **own})
    for name in own:
        with under("families", name):
            family = families.get(name)
            for slot in family.slots.values():
                if slot.tied_to not in (None, *family.slots):
                    message = f"{slot.name!r} is tied to {slot.tied_to!r}, which has no shape"
                    raise MistakeError(message, ["families", name, "tied", slot.name])
    return families


def _check_loose(tensors: Document, families: Families) -> None:
    """Refuse a rule of the top level that fits no family."""
    for pattern, rule in tensors.items():
        with under("tensors", pattern):
            known = map(families.get, families.definitions)
            family = next((each for each in known if not lacked_by(each, rule)), None)
            if family is None:
                raise Error(
                    f"in the rule for {pattern!r}, {lacked_by(families.get('vit'), rule)!r} is "
                    "not a canonical tensor of a vit, or of any other model"
                )
            loose_rules({pattern: rule}, family)


def _adding(tensors: Document, table: Table, first: bool) -> Table:
    """Add the rules that fit the table. Unless `first`, they only read names that it lacks."""
    own = {name: rule for name, rule in tensors.items() if not lacked_by(table.family, rule)}
    entries = loose_rules(own, table.family)
    rules = [entry for entry in entries if isinstance(entry, Rule)]
    return replace(
        table,
        rules=[*rules, *table.rules] if first else table.rules,
        fallbacks=() if first else rules,
        constants=[*table.constants, *(each for each in entries if isinstance(each, Constant))],
        asides=[*(each for each in entries if isinstance(each, Aside)), *table.asides],
    )


def _merged(own: Any, base: Any, key: str = "") -> Any:
    """Merge a recipe into the dialect that it extends. Its own keys come first, and prevail."""
    if isinstance(own, dict) and isinstance(base, dict):
        shared = () if key == "tensors" else own.keys() & base.keys()
        return own | base | own | {each: _merged(own[each], base[each], each) for each in shared}
    return own + base if key in ("include", "notes") else own

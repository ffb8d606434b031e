"""From a dialect file to its tables: check its keys, and follow the parts that it includes.

docs/recipes.md explains the keys.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from streamvit.dialects.layout import Layout
from streamvit.dialects.table import Aside, Condition, Constant, Default, Note, Padding, Rule, Table
from streamvit.dialects.write import OPERATIONS
from streamvit.errors import Error, nearest
from streamvit.models import patterns
from streamvit.models.family import FAMILIES, Family, family_of
from streamvit.models.positions import Positions
from streamvit.tensor.computed import METHODS

Document = Mapping[str, Any]

ASIDES = ("drop", "keep", "unmapped", "refuse")
_MOST_DEPTH = 12
_LONGEST_TEXT = 1024

_MOST_NESTING = 8
_SYNTAX = re.compile(r"[{}()|]")
_MOST_PARTS = 100
_MOST_RULES = 10_000


@dataclass(frozen=True)
class _Each:
    """A table with keys of the author's choice."""

    value: Any


@dataclass(frozen=True)
class _Needed:
    value: Any


# A form is a type, a set of words, a [list], a {table}, or a (choice) of forms.
_TERMS = (str, [str])
_CONDITION = {"when": _TERMS, "unless": _TERMS}
_RULE = {
    "is": str,
    "fuse": [str],
    "layout": str,
    "optional": (bool, str),
    "default": {"value": _Needed((int, float)), **_CONDITION},
    "pad": {"axis": _Needed(int), "to": _Needed([int]), **_CONDITION},
    "constant": set(OPERATIONS),
    **dict.fromkeys(ASIDES, str),
    **_CONDITION,
}
_INCLUSION = {
    "part": _Needed(str),
    **dict.fromkeys(["from", "under", "as", "config"], str),
    **dict.fromkeys(["optional", "stacked"], bool),
    **_CONDITION,
}
_PART = {
    "include": [_INCLUSION],
    "tensors": _Each((str, _RULE)),
    "facts": _Each(object),
    "remedies": _Each(str),
    "fixed": [str],
    "holds": [str],
    "config": _Each(object),
    "positions": {"rows": [{"all", "class", "none"}], "resize": set(METHODS), "square": bool},
    "notes": [{"text": _Needed(str), "refuse": bool, "warn": bool, **_CONDITION}],
}
_SETTING = {
    "help": _Needed(str),
    "type": {"text", "count", "number"},
    "choices": [str],
    "default": (str, int, float),
}
_DOCUMENT = {
    "summary": str,
    "extends": str,
    "target": bool,
    "dtype": {"float32", "float16", "bfloat16"},
    "wrapper": str,
    "settings": _Each(_SETTING),
    "spellings": _Each(_Each([str])),
    "tensors": _PART["tensors"],
    "parts": _Each(_PART),
    "models": _Each({"model": set(FAMILIES), "target": bool, **_PART}),
}
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


def check_syntax(document: Document) -> None:
    for path, fault in _faults(document, _DOCUMENT, ()):
        place = ".".join(key if key.isidentifier() else repr(key) for key in path)
        raise Error(f"{place or 'the top level'} {fault}")


def _faults(value: Any, form: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(form, _Needed):
        form = form.value
    if isinstance(form, tuple):
        form = next((each for each in form if _fits(value, each)), form[0])
    if form is object:
        kinds = {dict: _Each(object), list: [object], str: str, int: int, float: float, bool: bool}
        form = kinds.get(type(value), str)

    if len(path) > _MOST_DEPTH:
        yield path, "is nested too deeply"
    elif max(len(value) if isinstance(value, str) else 0, *map(len, ["", *path])) > _LONGEST_TEXT:
        yield path[:-1], f"has a text of more than {_LONGEST_TEXT} characters"
    elif not _fits(value, form):
        expected = {**_TYPE_NAMES, list: "a list", dict: "a table"}[_type_of(form)]
        yield path, f"must be {expected}"
    elif isinstance(form, set) and value not in form:
        yield path, f"must be one of {', '.join(sorted(form))}"
    elif isinstance(form, list):
        if not value and form != [object]:
            yield path, "must not be empty"
        for number, item in enumerate(value, start=1):
            yield from _faults(item, form[0], (*path, str(number)))
    elif isinstance(form, _Each):
        for key, item in value.items():
            yield from _faults(item, form.value, (*path, key))
    elif isinstance(form, dict):
        for key, item in value.items():
            if key not in form:
                yield path, _unknown_key(key, form)
            yield from _faults(item, form[key], (*path, key))
        for key in form.keys() - value.keys():
            if isinstance(form[key], _Needed):
                yield path, f"needs the key {key!r}"


def _fits(value: Any, form: Any) -> bool:
    return type(value) is _type_of(form)


def _type_of(form: Any) -> type:
    if isinstance(form, type):
        return form
    return str if isinstance(form, set) else list if isinstance(form, list) else dict


def _unknown_key(key: str, form: Document) -> str:
    if meant := nearest(key, form):
        return f"has the unknown key {key!r}, perhaps for {meant!r}"
    hint = "; a name with dots needs quotes" if form is _RULE else ""
    return f"has the unknown key {key!r} (the keys are {', '.join(form)}{hint})"


class NoSuchTensorError(Error):
    """A rule names a canonical tensor that its model has not."""


@dataclass(frozen=True)
class _Place:
    """Where a part's names, facts and config go in the whole model."""

    owner: str
    under: str = ""
    into: str = ""
    config: tuple[str, ...] = ()
    inherited: Condition = Condition()  # noqa: RUF009
    group: str | None = None
    stacked: bool = False
    nesting: int = 0

    @property
    def scope(self) -> str:
        return self.into.partition("block.")[0]

    def condition(self, value: Document) -> Condition:
        def terms(key: str) -> tuple[str, ...]:
            given = value.get(key, [])
            return tuple(
                self.scope + term for term in ([given] if isinstance(given, str) else given)
            )

        return Condition(
            self.inherited.when + terms("when"), self.inherited.unless + terms("unless")
        )


def build_table(dialect: str, name: str, documents: Mapping[str, Document], prefix: str) -> Table:
    """`prefix` is what `{prefix}` stands for."""
    document = documents[dialect]
    section = document["models"][name]
    if section.get("model", name) not in FAMILIES:
        raise Error(f"models.{name} needs the key 'model', as one of {', '.join(FAMILIES)}")
    family = family_of(section.get("model", name))
    parts = list(islice(_parts(section, _Place(dialect), documents), _MOST_PARTS + 1))
    if len(parts) > _MOST_PARTS:
        raise Error(f"models.{name} includes more than {_MOST_PARTS} parts")

    entries: list[Rule | Constant | Aside] = []
    for part, place in parts:
        place = replace(place, under=place.under.replace("{prefix}", f"({prefix}|)"))
        entries += _entries(part.get("tensors", {}), place, family)
        if len(entries) > _MOST_RULES:
            raise Error(f"models.{name} has more than {_MOST_RULES:,} rules")

    def scoped(key: str) -> dict[str, Any]:
        return {
            place.scope + fact: value
            for part, place in reversed(parts)
            for fact, value in part.get(key, {}).items()
        }

    def terms(key: str) -> set[str]:
        return {place.scope + term for part, place in parts for term in part.get(key, [])}

    config: dict[tuple[str, ...], Any] = {}
    for part, place in parts:
        for path, leaf in _leaves(part.get("config", {}), place.config, place.scope):
            config.setdefault(path, leaf)
    positions: Document = next((part["positions"] for part, _ in parts if "positions" in part), {})
    return Table(
        dialect,
        family,
        is_target=section.get("target", document.get("target", True)),
        borrows=any(place.owner != dialect for _, place in parts),
        rules=[entry for entry in entries if isinstance(entry, Rule)],
        constants=[entry for entry in entries if isinstance(entry, Constant)],
        asides=[entry for entry in entries if isinstance(entry, Aside)],
        notes=[
            Note(note["text"], place.scope, place.condition(note), _kind(note))
            for part, place in parts
            for note in part.get("notes", [])
        ],
        positions=Positions(**positions),
        facts=scoped("facts"),
        remedies=scoped("remedies"),
        fixed=terms("fixed") & scoped("facts").keys(),
        holds=terms("holds"),
        config=config,
        spellings=document.get("spellings", {}),
    )


def _kind(note: Document) -> str:
    return next((kind for kind in ("refuse", "warn") if note.get(kind)), "advice")


def loose_rules(tensors: Document, family: Family) -> list[Rule | Constant | Aside]:
    """Rules that stand in no model's section. They ask for nothing to be present."""
    entries = _entries(tensors, _Place(""), family)
    return [
        replace(entry, group=entry.pattern) if isinstance(entry, Rule) else entry
        for entry in entries
    ]


def _parts(
    section: Document, place: _Place, documents: Mapping[str, Document]
) -> Iterator[tuple[Document, _Place]]:
    """The section, and then all that it includes. What comes earlier prevails."""
    yield section, place
    for inclusion in section.get("include", []):
        owner, name = inclusion.get("from", place.owner), inclusion["part"]
        part = documents.get(owner, {}).get("parts", {}).get(name)
        if part is None:
            raise Error(f"it includes the part {name!r}, which {owner} has not")
        if place.nesting == _MOST_NESTING:
            raise Error(f"the part {name!r} is nested too deeply, or includes itself")
        into = place.into + inclusion.get("as", "")
        inner = _Place(
            owner,
            place.under + inclusion.get("under", ""),
            into,
            place.config + tuple(filter(None, [inclusion.get("config")])),
            place.condition(inclusion),
            into + name if inclusion.get("optional") else place.group,
            inclusion.get("stacked", place.stacked),
            place.nesting + 1,
        )
        yield from _parts(part, inner, documents)


def _leaves(
    template: Document, path: tuple[str, ...], scope: str
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in template.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*path, key), scope)
        elif isinstance(value, str):
            yield (*path, key), re.sub(r"^\{(has )?", lambda start: start[0] + scope, value)
        else:
            yield (*path, key), value


def _entries(tensors: Document, place: _Place, family: Family) -> Iterator[Rule | Constant | Aside]:
    for pattern, value in tensors.items():
        try:
            rule = {"is": value} if isinstance(value, str) else value
            yield from _entry(place.under + pattern, rule, place, family)
        except Error as error:
            raise type(error)(f"in the rule for {pattern!r}, {error}") from None


def _entry(
    pattern: str, value: Document, place: _Place, family: Family
) -> Iterator[Rule | Constant | Aside]:
    actions = [key for key in ("is", "fuse", "constant", *ASIDES) if key in value]
    if len(actions) != 1:
        raise Error(f"there must be just one of the keys is, fuse, constant, {', '.join(ASIDES)}")
    [action] = actions
    if action in ("is", "fuse"):
        yield from _rules(pattern, value, place, family)
        return
    if others := value.keys() - {action, *(["when", "unless"] if action == "constant" else [])}:
        raise Error(f"{min(others)!r} does not go with {action!r}")
    for [each] in patterns.expand(pattern):
        _check_pattern(each)
        if action == "constant":
            yield Constant(each, value[action], place.scope, place.condition(value))
        else:
            yield Aside(each, action, value[action], place.scope)


def _rules(pattern: str, value: Document, place: _Place, family: Family) -> Iterator[Rule]:
    layout = Layout.parse(value["layout"]) if "layout" in value else None
    optional = value.get("optional", "default" in value)
    group = pattern if optional is True else place.scope + optional if optional else place.group
    default = padding = None
    if given := value.get("default"):
        default = Default(given["value"], place.condition(given))
    if given := value.get("pad"):
        padding = Padding(given["axis"], tuple(sorted(given["to"])), place.condition(given))

    members = [place.into + name for name in value.get("fuse") or [value["is"]]]
    for each, *names in patterns.expand(pattern, *members):
        _check_pattern(each)
        for name in names:
            if name not in family.slots:
                raise NoSuchTensorError(f"{name!r} is not a canonical tensor of a {family}")
            indices = each.count(patterns.INDEX) + place.stacked
            if "*" in each or indices != name.count(patterns.INDEX) or names.count(name) > 1:
                raise Error(f"the name cannot be written back from {name!r}")
        slots = tuple(family.slots[name] for name in names)
        if len({(len(slot.sizes), slot.scope) for slot in slots}) > 1 or (
            len(slots) > 1 and not slots[0].sizes
        ):
            raise Error("its tensors cannot be joined along a first axis")
        if padding and not 0 <= padding.axis < len(slots[0].sizes):
            raise Error(f"{names[0]!r} has no axis {padding.axis} to pad")
        yield Rule(each, slots, layout, place.condition(value), group, default, padding)


def _check_pattern(pattern: str) -> None:
    for spelling in patterns.spellings(pattern):
        if not spelling or _SYNTAX.search(spelling.replace(patterns.INDEX, "")):
            raise Error("the name must be text with {i}, {a,b} and (a|b), none within another")

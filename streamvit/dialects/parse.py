"""From a dialect file to its tables: follow the parts that it includes, and check each rule."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from streamvit.dialects.apply import Padding
from streamvit.dialects.layout import Layout
from streamvit.dialects.syntax import ASIDES, Document
from streamvit.dialects.table import Aside, Condition, Constant, Entry, Note, Rule, Table
from streamvit.errors import Error
from streamvit.io.toml_documents import MistakeError, under
from streamvit.models import patterns
from streamvit.models.family import Families, Family
from streamvit.models.positions import Positions

_MOST_NESTING = 8
_MOST_PARTS = 100
_MOST_RULES = 10_000
_LARGEST_ADDEND = 1e30


@dataclass(frozen=True)
class Library:
    """All that a dialect file may refer to."""

    documents: Mapping[str, Document]
    families: Families


@dataclass(frozen=True)
class _Place:
    """Where a part's names, facts and config go in the whole model."""

    owner: str
    keys: tuple[str, ...] = ()  # For the line of a mistake: its section's, or else its include's.
    under: str = ""
    into: str = ""
    config: tuple[str, ...] = ()
    inherited: Condition = Condition()  # noqa: RUF009
    group: str | None = None
    stacked: bool = False
    nesting: int = 0
    choices: tuple[str, ...] = ()  # The parts that may stand here, the chosen one first.

    @property
    def scope(self) -> str:
        return self.into.partition("block.")[0]

    def condition(self, value: Document) -> Condition:
        def terms(key: str) -> tuple[str, ...]:
            given = [value[key]] if isinstance(value.get(key), str) else value.get(key, [])
            return tuple(self.scope + term for term in given)

        outer = self.inherited
        return Condition(outer.when + terms("when"), outer.unless + terms("unless"))


@dataclass(frozen=True)
class Variants:
    """One model's tables, one for each choice of its open parts, built as they are asked for."""

    dialect: str
    name: str
    library: Library
    prefix: str  # What `{prefix}` stands for.
    built: dict[object, Table] = field(default_factory=dict)

    def __call__(self, chosen: Mapping[str, str]) -> Table:
        if (key := frozenset(chosen.items())) not in self.built:
            with under("models", self.name):
                self.built[key] = _build_table(self, chosen)
        return self.built[key]


def _build_table(variants: Variants, chosen: Mapping[str, str]) -> Table:
    dialect, name, library = variants.dialect, variants.name, variants.library
    document = library.documents[dialect]
    section = document["models"][name]
    if (model := section.get("model", name)) not in library.families.definitions:
        known = ", ".join(library.families.whole)
        raise Error(f"models.{name} needs the key 'model', as one of {known}")
    found = _parts(section, _Place(dialect, ("models", name)), library, chosen)
    parts = list(islice(found, _MOST_PARTS + 1))
    if len(parts) > _MOST_PARTS:
        raise Error(f"models.{name} includes more than {_MOST_PARTS} parts")
    open_parts = [(part, place) for part, place in parts if place.choices]
    family = library.families.get(model, {at.scope: part["model"] for part, at in open_parts})

    entries: list[Entry] = []
    for part, place in parts:
        place = replace(place, under=place.under.replace("{prefix}", f"({variants.prefix}|)"))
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
    types = {place.scope: part["types"] for part, place in reversed(parts) if "types" in part}
    return Table(
        dialect,
        family,
        is_target=section.get("target", document.get("target", True)),
        borrows=any(place.owner != dialect for _, place in parts),
        rules=[entry for entry in entries if isinstance(entry, Rule)],
        constants=[entry for entry in entries if isinstance(entry, Constant)],
        asides=[entry for entry in entries if isinstance(entry, Aside)],
        notes=[_note(note, place) for part, place in parts for note in part.get("notes", [])],
        positions=Positions(**positions),
        facts={f"{scope}architecture": each[0] for scope, each in types.items()} | scoped("facts"),
        remedies=scoped("remedies"),
        fixed=terms("fixed") & scoped("facts").keys(),
        holds=terms("holds"),
        config=config,
        spellings=document.get("spellings", {}),
        types=types,
        choices={place.scope: place.choices for _, place in open_parts},
        chosen={place.scope: place.choices[0] for _, place in open_parts},
        vary=variants,
    )


def _note(note: Document, place: _Place) -> Note:
    kind = next((kind for kind in ("refuse", "doubt", "warn") if note.get(kind)), "advice")
    return Note(note["text"], place.scope, place.condition(note), kind, note.get("doubt", ""))


def loose_rules(tensors: Document, family: Family) -> list[Entry]:
    """Parse rules that stand in no model's section. They ask for nothing to be present."""
    entries = _entries(tensors, _Place(""), family)
    return [
        replace(entry, group=entry.pattern) if isinstance(entry, Rule) else entry
        for entry in entries
    ]


def lacked_by(family: Family, rule: str | Document) -> str | None:
    """Name a canonical tensor of the rule that the family does not have, if there is one."""
    members = [rule] if isinstance(rule, str) else rule.get("fuse", [rule.get("is")])
    names = (name for each in filter(None, members) for [name] in patterns.expand(each))
    return next((name for name in names if name not in family.slots), None)


def _parts(
    section: Document, place: _Place, library: Library, chosen: Mapping[str, str]
) -> Iterator[tuple[Document, _Place]]:
    """Yield the section, and then all that it includes. What comes earlier prevails."""
    yield section, place
    for number, inclusion in enumerate(section.get("include", []), start=1):
        owner, name = inclusion.get("from", place.owner), inclusion["part"]
        parts = library.documents.get(owner, {}).get("parts", {})
        keys = (*place.keys, "include", str(number))
        if name not in parts:
            raise MistakeError(f"it includes the part {name!r}, which {owner} has not", keys)
        if place.nesting == _MOST_NESTING:
            raise MistakeError(f"the part {name!r} is nested too deeply, or includes itself", keys)
        into, choices = place.into + inclusion.get("as", ""), tuple[str, ...]()
        if inclusion.get("any"):
            with under(*keys):
                choices = _of_a_kind(chosen.get(into, name), parts, library.families)
            name = choices[0]
        inner = _Place(
            owner,
            ("parts", name) if owner == place.owner and place.keys[2:] == () else keys,
            place.under + inclusion.get("under", ""),
            into,
            place.config + tuple(filter(None, [inclusion.get("config")])),
            place.condition(inclusion),
            into + name if inclusion.get("optional") else place.group,
            inclusion.get("stacked", place.stacked),
            place.nesting + 1,
            choices,
        )
        yield from _parts(parts[name], inner, library, chosen)


def _of_a_kind(name: str, parts: Document, families: Families) -> tuple[str, ...]:
    """Name this part, and then the others that are a whole model of the same kind."""
    kinds = {
        key: families.get(part["model"]).kind for key, part in parts.items() if "model" in part
    }
    if name not in kinds:
        raise Error(f"the part {name!r} needs the key 'model', for another to take its place")
    return (name, *(key for key in kinds if key != name and kinds[key] == kinds[name]))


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


def _entries(tensors: Document, place: _Place, family: Family) -> Iterator[Entry]:
    for pattern, value in tensors.items():
        try:
            rule = {"is": value} if isinstance(value, str) else value
            yield from _entry(place.under + pattern, rule, place, family)
        except Error as error:
            keys = (*place.keys, "tensors", pattern)
            raise MistakeError(f"in the rule for {pattern!r}, {error}", keys) from None


def action_of(rule: Document, actions: tuple[str, ...]) -> str:
    if len(found := [key for key in actions if key in rule]) != 1:
        raise Error(f"there must be just one of the keys {', '.join(actions)}")
    return found[0]


def addend_of(rule: Document) -> float:
    if not abs(addend := rule.get("add", 0)) < _LARGEST_ADDEND:
        raise Error(f"`add` must be a number of less than {_LARGEST_ADDEND:g}")
    return float(addend)


def _entry(pattern: str, value: Document, place: _Place, family: Family) -> Iterator[Entry]:
    action = action_of(value, ("is", "fuse", "constant", *ASIDES))
    if action in ("is", "fuse"):
        yield from _rules(pattern, value, place, family)
        return
    if others := value.keys() - {action, *(["when", "unless"] if action == "constant" else [])}:
        raise Error(f"{min(others)!r} does not go with {action!r}")
    for [each] in patterns.expand(pattern):
        patterns.check(each)
        if action != "constant":
            yield Aside(each, action, value[action], place.scope)
        elif set(patterns.letters(each)) - {patterns.BLOCK}:
            raise Error("a constant's name can have no other number than {i}")
        else:
            yield Constant(each, value[action], place.scope, place.condition(value))


def _rules(pattern: str, value: Document, place: _Place, family: Family) -> Iterator[Rule]:
    layout = Layout.parse(value["layout"]) if "layout" in value else None
    optional = value.get("optional", "default" in value)
    group = pattern if optional is True else place.scope + optional if optional else place.group
    default, pad = value.get("default", {}), value.get("pad", {})
    padding = Padding(pad["axis"], tuple(sorted(pad["to"]))) if pad else None
    stack = value.get("stack", patterns.BLOCK if place.stacked else "")
    condition, defaults_when, pads_when = map(place.condition, (value, default, pad))
    rule = partial(Rule, padding=padding, layout=layout, addend=addend_of(value), stack=stack)

    members = [place.into + name for name in value.get("fuse") or [value["is"]]]
    for each, *names in patterns.expand(pattern, *members):
        patterns.check_writable(each)
        letters = sorted([*set(patterns.letters(each)), *filter(None, [stack])])
        for name in names:
            if name not in family.slots:
                raise Error(f"{name!r} is not a canonical tensor of a {family}")
            if "*" in each or names.count(name) > 1:
                raise Error(f"the name cannot be written back from {name!r}")
            if letters != sorted(patterns.letters(name)):
                raise Error(
                    f"the name cannot be written back from {name!r}: each number of that must be "
                    "either in the name or in `stack`, and no other"
                )
        slots = tuple(family.slots[name] for name in names)
        kinds = {(len(slot.sizes), slot.scope) for slot in slots}
        if len(kinds) > 1 or (len(slots) > 1 and not slots[0].sizes):
            raise Error("its tensors cannot be joined along a first axis")
        if padding and not 0 <= padding.axis < len(slots[0].sizes):
            raise Error(f"{names[0]!r} has no axis {padding.axis} to pad")
        yield rule(each, slots, condition, group, default.get("value"), defaults_when, pads_when)

"""The keys that a dialect file or a recipe may have. docs/recipes.md explains them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from streamvit.dialects.write import OPERATIONS
from streamvit.errors import nearest
from streamvit.io.toml_documents import MistakeError
from streamvit.tensor.resampling import METHODS

Document = Mapping[str, Any]

ASIDES = ("drop", "keep", "unmapped", "refuse")
_MOST_DEPTH = 12
_LONGEST_TEXT = 1024


@dataclass(frozen=True)
class _Needed:
    value: Any


# A form is a type, a set of words, a [list], a {table}, or a (choice) of forms.
# A table with the key `str` has keys of the author's choice.
_TERMS = (str, [str])
_CONDITION = {"when": _TERMS, "unless": _TERMS}
_MAKING = {"is": str, "fuse": [str], "layout": str, "stack": str, "add": (float, int)}
_REWRITE = {**_MAKING, "split": str, "shares": [int], "sizes": {str: int}, "drop": str}
_RULE = {
    **_MAKING,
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
    **dict.fromkeys(["optional", "stacked", "any"], bool),
    **_CONDITION,
}
_PART = {
    "model": str,
    "types": [str],
    "include": [_INCLUSION],
    "tensors": {str: (str, _RULE)},
    "facts": {str: object},
    "remedies": {str: str},
    "fixed": [str],
    "holds": [str],
    "config": {str: object},
    "positions": {"rows": [{"all", "class", "none"}], "resize": set(METHODS), "square": bool},
    "notes": [{"text": _Needed(str), "refuse": bool, "warn": bool, "doubt": str, **_CONDITION}],
}
_FAMILY = {
    **dict.fromkeys(["kind", "stack"], str),
    **{key: [str] for key in ("extends", "spare", "early")},
    **{key: {str: str} for key in ("shapes", "parts", "same", "tied", "counts")},
    "follows": {str: [str]},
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
    "runtime": str,
    "signs": {"names": [str], "channels_last": [str]},
    "wrapper": str,
    "instead": str,
    "settings": {str: _SETTING},
    "architectures": {str: object},
    "spellings": {str: {str: [str]}},
    "tensors": _PART["tensors"],
    "parts": {str: _PART},
    "models": {str: {"target": bool, **_PART}},
    "families": {str: _FAMILY},
    "rewrite": {str: (str, _REWRITE)},
}
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_TYPE_NAMES |= {list: "a list", dict: "a table"}


def check_syntax(document: Document) -> None:
    for path, fault, *keys in _faults(document, _DOCUMENT, ()):
        place = ".".join(key if key.isidentifier() else repr(key) for key in path)
        raise MistakeError(f"{place or 'the top level'} {fault}", [*path, *keys])


def _faults(value: Any, form: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield each fault as its path, what is wrong there, and perhaps a key that shows its line."""
    given = type(value)
    if isinstance(form, _Needed):
        form = form.value
    if isinstance(form, tuple):
        form = next((each for each in form if _type_of(each) is given), form[0])
    if form is object:
        kinds = {dict: {str: object}, list: [object], str: str, int: int, float: float, bool: bool}
        form = kinds.get(given, str)

    if len(path) > _MOST_DEPTH:
        yield path, "is nested too deeply"
    elif max(len(value) if isinstance(value, str) else 0, *map(len, ["", *path])) > _LONGEST_TEXT:
        yield path[:-1], f"has a text of more than {_LONGEST_TEXT} characters"
    elif (expected := _type_of(form)) is not given:
        yield path, f"must be {_TYPE_NAMES[expected]}"
    elif isinstance(form, set) and value not in form:
        yield path, f"must be one of {', '.join(sorted(form))}"
    elif isinstance(form, list):
        if not value and form != [object]:
            yield path, "must not be empty"
        for number, item in enumerate(value, start=1):
            yield from _faults(item, form[0], (*path, str(number)))
    elif isinstance(form, dict):
        for key, item in value.items():
            if key not in form and str not in form:
                yield path, _unknown_key(key, form), key
            yield from _faults(item, form.get(key) or form[str], (*path, key))
        for key in form.keys() - value.keys():
            if isinstance(form[key], _Needed):
                yield path, f"needs the key {key!r}"


def _type_of(form: Any) -> type:
    if isinstance(form, type):
        return form
    return str if isinstance(form, set) else list if isinstance(form, list) else dict


def _unknown_key(key: str, form: Document) -> str:
    if meant := nearest(key, form):
        return f"has the unknown key {key!r}, perhaps for {meant!r}"
    hint = "; a name with dots needs quotes" if form in (_RULE, _REWRITE) else ""
    return f"has the unknown key {key!r} (the keys are {', '.join(form)}{hint})"

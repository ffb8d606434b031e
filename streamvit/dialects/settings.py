"""The values of --set, checked against those that the target's file declares."""

import re
from collections.abc import Mapping
from math import isfinite
from typing import Any

from streamvit.dialects.catalogue import Dialect
from streamvit.dialects.syntax import Document
from streamvit.errors import Error, choose
from streamvit.values import parse_count

_LARGEST_COUNT = 1 << 16


def parse_settings(dialect: Dialect, given: Mapping[str, str]) -> dict[str, Any]:
    declared = dialect.settings
    if given and not declared:
        raise Error(f"The {dialect.name} dialect has no settings. Leave --set out.")
    values = {name: each["default"] for name, each in declared.items() if "default" in each}
    for spelled, text in given.items():
        name = choose(f"setting of {dialect.name}", spelled, declared)
        values[name] = _value(name, declared[name], text.strip())
    return values


def _value(name: str, declaration: Document, text: str) -> str | int | float:
    if "choices" in declaration:
        return choose(name, text, declaration["choices"])
    kind = declaration.get("type", "text")
    if kind == "text":
        if re.fullmatch(r"[\w./-]{0,200}", text):
            return text
        raise Error(f"--set {name} takes letters, digits and . _ / -, not {text!r}.")
    if kind == "count":
        return parse_count(f"--set {name}", text, _LARGEST_COUNT)
    try:
        if isfinite(number := float(text)) and number > 0:
            return number
    except ValueError:
        pass
    raise Error(f"--set {name} takes a number above zero, not {text!r}.")

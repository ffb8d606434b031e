"""Parse the value of an option or an argument, or refuse it.

Most parsers take the option's flag, for their message, and then what was given: the text of a
command line, or one of TOML's or Python's own types.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamvit.dialects.catalogue import Dialect
from streamvit.dialects.syntax import Document
from streamvit.errors import UsageError, choose, listing
from streamvit.formats.registry import SUFFIXES
from streamvit.io.remote.addresses import parse_address
from streamvit.io.remote.paths import Location
from streamvit.io.remote.secrets import is_address, without_secrets
from streamvit.models.pipeline import Division
from streamvit.tensor import Tensor

# A source as a program gives it: a path, a mapping of arrays, or tensors that have names.
Given = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Tensor]
Texts = str | Iterable[str]
Pairs = Texts | Mapping[str, object]

_MOST_HEADS = 1 << 20
_MOST_STAGES = 256
_LONGEST_SIDE = 1 << 20
_LARGEST_COUNT = 1 << 16


def parse_source(given: Given) -> Location | Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable):
        return parse_location("source", given)
    tensors: dict[str, Tensor] = {}
    for tensor in given:
        if not isinstance(tensor, Tensor):
            raise UsageError(
                f"The source has a {type(tensor).__name__} where a streamvit.Tensor is expected. "
                "For arrays, give a mapping from their names."
            )
        if tensor.name in tensors:
            raise UsageError(f"The source has two tensors named {tensor.name!r}. Leave one out.")
        tensors[tensor.name] = tensor
    return tensors


def parse_location(role: str, given: str | os.PathLike[str]) -> Location:
    text = os.fspath(given)
    return parse_address(text) if is_address(text) else parse_path(role, text)


def parse_output(given: str | os.PathLike[str]) -> Location:
    text = os.fspath(given)
    if not is_address(text):
        return parse_path("output", text)
    if not text.strip().lower().startswith("s3://"):
        raise UsageError(
            f"The output cannot be an address, as {without_secrets(text)} is, unless it starts "
            "with s3://. Name a path."
        )
    return parse_address(text)


def parse_locations(option: str, given: Any) -> list[Location]:
    paths = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(f"{option} takes a path, or a list of paths. Correct it.")
    return [parse_location(f"path of {option}", path) for path in paths]


def parse_path(role: str, given: str | os.PathLike[str]) -> Path:
    text = os.fspath(given)
    if is_address(text):
        raise UsageError(
            f"The {role} cannot be an address, as {without_secrets(text)} is. Name a path."
        )
    # An unset shell variable leaves "" or ".ckpt", and "-" asks for a pipe.
    if text in ("", "-") or Path(text).name.lower() in SUFFIXES or "\0" in text:
        raise UsageError(f"The {role} cannot be {text!r}. Name a file or a folder.")
    return Path(text)


def parse_count(option: str, given: object, most: int) -> int:
    if re.fullmatch(r"\s*\+?[0-9]{1,9}\s*", str(given)) and 1 <= int(str(given)) <= most:
        return int(str(given))
    raise UsageError(f"{option} takes a whole number from 1 to {most:,}, not {given!r}.")


def parse_device(option: str, given: str) -> str | None:
    """Parse a device's name. The CPU is None, since NumPy does the work there."""
    spelled = str(given).strip().lower()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", spelled):
        raise UsageError(f"{option} takes cpu, cuda or cuda:N, not {given!r}.")
    return None if spelled == "cpu" else spelled


def parse_tolerance(option: str, given: float) -> float:
    if 0 <= given < math.inf:
        return given
    raise UsageError(f"{option} takes a number of zero or more, such as 1e-5, not {given!r}.")


def parse_factors(option: str, given: float | str | Iterable[float | str]) -> list[float]:
    with suppress(ValueError, TypeError):
        factors = [float(str(each)) for each in _items(given, ",")]
        if all(map(math.isfinite, factors)):
            return factors
    shown = listing(map(str, _items(given, ",")))
    raise UsageError(f"{option} takes a number such as 0.5, not {shown}.")


def parse_texts(option: str, given: Texts) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))


def parse_names(option: str, given: Texts) -> tuple[str, ...]:
    names = parse_texts(option, given)
    if odd := listing(name for name in names if not re.fullmatch(r"[\w-]+", name)):
        raise UsageError(f"{option} takes one name as a refusal gives it, not {odd}.")
    return names


def parse_pairs(option: str, given: Pairs) -> list[tuple[str, str]]:
    if isinstance(given, Mapping):
        return [(str(key), str(value)) for key, value in given.items()]
    pairs = [text.partition("=") for text in parse_texts(option, given)]
    for key, sign, _ in pairs:
        if not sign:
            raise UsageError(f"{option} takes two things with = between them, not {key!r}.")
    return [(key, value) for key, _, value in pairs]


def parse_renamings(option: str, given: Pairs) -> list[tuple[str, str]]:
    renamings = parse_pairs(option, given)
    for old, new in renamings:
        if new.count("*") > old.count("*"):
            raise UsageError(f"{option} has more * in {new!r} than in {old!r}. Take one out.")
    return renamings


def parse_heads(option: str, given: int | str | Mapping[str, int]) -> dict[str, int]:
    """Parse 12, vision=16,text=12 or 12,decoder=16. A bare number is the main part's."""
    if isinstance(given, Mapping):
        terms = [f"{part}={count}" for part, count in given.items()]
    else:
        terms = str(given).split(",")
    return {
        part.strip().lower(): parse_count(option, count, _MOST_HEADS)
        for part, _, count in (term.rpartition("=") for term in terms)
    }


def parse_sides(option: str, given: int | str | Iterable[int]) -> tuple[int, int]:
    """Parse 224, or a height and a width as 224x320."""
    sides = _items(given, "[xX\N{MULTIPLICATION SIGN}]")
    if len(sides) not in (1, 2) or not all(str(side).strip().isdecimal() for side in sides):
        raise UsageError(
            f"{option} takes one number, or a height and a width as 224x320, not {given!r}."
        )
    height, width = (parse_count(option, side, _LONGEST_SIDE) for side in (sides[0], sides[-1]))
    return height, width


def parse_division(option: str, given: int | str | Iterable[int]) -> Division:
    """Parse the blocks of each stage, or from "auto:4" the number of stages."""
    if stages := re.fullmatch(r"\s*auto:(.*)", str(given), re.IGNORECASE):
        return parse_count(f"{option} auto:", stages[1], _MOST_STAGES)
    counts = _items(given, ",")
    if not (0 < len(counts) <= _MOST_STAGES and all(str(n).strip().isdecimal() for n in counts)):
        raise UsageError(
            f"{option} takes the blocks of up to {_MOST_STAGES} stages as 3,3,3,3, or a number "
            f"of stages as auto:4, not {given!r}."
        )
    return tuple(parse_count(f"Each stage of {option}", count, 10**6) for count in counts)


def _items(given: object, separator: str) -> list[object]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return list(re.split(separator, str(given)))
    return list(given)


def parse_settings(dialect: Dialect, given: Mapping[str, str]) -> dict[str, Any]:
    """Parse the values of --set, which the target's table must declare."""
    declared = dialect.settings
    if given and not declared:
        raise UsageError(f"The {dialect.name} dialect has no settings. Leave --set out.")
    values = dialect.default_settings
    for spelled, text in given.items():
        name = choose(f"setting of {dialect.name}", spelled, declared)
        values[name] = _setting(name, declared[name], text.strip())
    return values


def _setting(name: str, declaration: Document, text: str) -> str | int | float:
    if "choices" in declaration:
        return choose(name, text, declaration["choices"])
    kind = declaration.get("type", "text")
    if kind == "text":
        if re.fullmatch(r"[\w./-]{0,200}", text):
            return text
        raise UsageError(f"--set {name} takes letters, digits and . _ / -, not {text!r}.")
    if kind == "count":
        return parse_count(f"--set {name}", text, _LARGEST_COUNT)
    with suppress(ValueError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise UsageError(f"--set {name} takes a number above zero, not {text!r}.")

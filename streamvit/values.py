"""The values of options, from the text of a command line or from Python's own types."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from streamvit.errors import Error
from streamvit.formats.registry import SUFFIXES
from streamvit.remote.addresses import is_address, parse_address, without_secrets
from streamvit.remote.paths import Location

Texts = str | Iterable[str]
Pairs = Texts | Mapping[str, object]

_MOST_HEADS = 1 << 20
_MOST_STAGES = 256
_LONGEST_SIDE = 1 << 20


def parse_location(role: str, given: str | os.PathLike[str]) -> Location:
    text = os.fspath(given)
    return parse_address(text) if is_address(text) else parse_path(role, text)


def parse_path(role: str, given: str | os.PathLike[str]) -> Path:
    text = os.fspath(given)
    if is_address(text):
        raise Error(f"The {role} cannot be an address, as {without_secrets(text)} is. Name a path.")
    # An unset shell variable leaves "" or ".ckpt", and "-" asks for a pipe.
    if text in ("", "-") or Path(text).name.lower() in SUFFIXES or "\0" in text:
        raise Error(f"The {role} cannot be {text!r}. Name a file or a folder.")
    return Path(text)


def parse_count(option: str, given: object, most: int) -> int:
    if re.fullmatch(r"\s*[0-9]{1,9}\s*", str(given)) and 1 <= int(str(given)) <= most:
        return int(str(given))
    raise Error(f"{option} takes a whole number from 1 to {most:,}, not {given!r}.")


def parse_device(given: str) -> str | None:
    """None for the CPU, where NumPy does the work."""
    spelled = str(given).strip().lower()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", spelled):
        raise Error(f"--device takes cpu, cuda or cuda:N, not {given!r}.")
    return None if spelled == "cpu" else spelled


def parse_tolerance(option: str, given: float) -> float:
    if 0 <= given < math.inf:
        return given
    raise Error(f"{option} takes a number of zero or more, such as 1e-5, not {given!r}.")


def parse_texts(given: Texts | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given or ()))


def parse_pairs(option: str, given: Pairs | None) -> list[tuple[str, str]]:
    if isinstance(given, Mapping):
        return [(str(key), str(value)) for key, value in given.items()]
    pairs = [text.partition("=") for text in parse_texts(given)]
    for key, sign, _ in pairs:
        if not sign:
            raise Error(f"{option} takes two things with = between them, not {key!r}.")
    return [(key, value) for key, _, value in pairs]


def parse_renamings(given: Pairs | None) -> list[tuple[str, str]]:
    renamings = parse_pairs("--rename", given)
    for old, new in renamings:
        if new.count("*") > old.count("*"):
            raise Error(f"--rename has more * in {new!r} than in {old!r}. Take one out.")
    return renamings


def parse_heads(given: int | str | Mapping[str, int] | None) -> dict[str, int]:
    """From 12, or vision=16,text=12, or 12,decoder=16. A bare number is the main part's."""
    if isinstance(given, Mapping):
        terms = [f"{part}={count}" for part, count in given.items()]
    else:
        terms = [] if given is None else str(given).split(",")
    return {
        part.strip().lower(): parse_count("--heads", count, _MOST_HEADS)
        for part, _, count in (term.rpartition("=") for term in terms)
    }


def parse_sides(option: str, given: int | str | Iterable[int]) -> tuple[int, int]:
    """From 224, or from a height and a width as 224x320."""
    sides = _items(given, "[xX\N{MULTIPLICATION SIGN}]")
    if len(sides) not in (1, 2) or not all(str(side).strip().isdecimal() for side in sides):
        raise Error(
            f"{option} takes one number, or a height and a width as 224x320, not {given!r}."
        )
    return parse_count(option, sides[0], _LONGEST_SIDE), parse_count(
        option, sides[-1], _LONGEST_SIDE
    )


def parse_division(given: int | str | Iterable[int]) -> tuple[int, ...] | int:
    """The blocks of each stage, or from "auto:4" the number of stages."""
    if stages := re.fullmatch(r"\s*auto:(.*)", str(given), re.IGNORECASE):
        return parse_count("--pipeline auto:", stages[1], _MOST_STAGES)
    counts = _items(given, ",")
    if not (0 < len(counts) <= _MOST_STAGES and all(str(n).strip().isdecimal() for n in counts)):
        raise Error(
            f"--pipeline takes the blocks of up to {_MOST_STAGES} stages as 3,3,3,3, or a number "
            f"of stages as auto:4, not {given!r}."
        )
    return tuple(parse_count("Each stage of --pipeline", count, 10**6) for count in counts)


def _items(given: int | str | Iterable[int], separator: str) -> list[object]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return list(re.split(separator, str(given)))
    return list(given)

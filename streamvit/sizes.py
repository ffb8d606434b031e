"""Byte counts as people type and read them."""

import re
from decimal import Decimal

from streamvit.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(ib|i|b)?|b)?", re.ASCII)


def parse_size(option: str, given: int | str) -> int:
    """Parse a size. `2GB` is decimal, as on the Hub; `2GiB` and `2G` are binary, as in Docker."""
    if match := _SIZE.fullmatch(str(given).strip().lower()):
        number, prefix, ending = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if size := int(Decimal(number) * (1000 if ending == "b" else 1024) ** power):
            return size
    raise UsageError(f"{option} takes a size above zero, such as 96MiB or 2GB, not {given!r}.")


def show_size(size: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"

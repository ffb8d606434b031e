"""The user's own edits to a source's names: --only, --drop and --rename."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from streamvit.errors import Error, UsageError, listing
from streamvit.io import limits
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor, stages


def only_and_drop(
    tensors: Sequence[Tensor], only: Sequence[str], drop: Sequence[str], ledger: Ledger
) -> list[Tensor]:
    used, chosen = set[str](), []
    for tensor in tensors:
        matching = {glob for glob in (*only, *drop) if fnmatchcase(tensor.name, glob)}
        used |= matching
        if not matching.isdisjoint(drop):
            ledger.drop(tensor, "--drop names it")
        elif only and not matching:
            ledger.drop(tensor, "--only does not name it")
        else:
            chosen.append(tensor)
    for option, globs in [("--only", only), ("--drop", drop)]:
        if idle := [glob for glob in globs if glob not in used]:
            raise _idle_error(option, idle[0], tensors, "A pattern covers a whole name: 'head.*'.")
    if not chosen:
        raise UsageError("--only and --drop leave no tensor to write. Check their patterns.")
    return chosen


def rename(tensors: Sequence[Tensor], renamings: Sequence[tuple[str, str]]) -> Iterator[Tensor]:
    """Apply --rename. Each renaming sees the names that those before it gave."""
    for old, new in renamings:
        tensors = list(_rename(tensors, old, new))
    return stages.distinct(tensors)


def _rename(tensors: Sequence[Tensor], old: str, new: str) -> Iterator[Tensor]:
    is_used = False
    for tensor in tensors:
        name = _renamed(tensor.name, old, new)
        if name == "":
            raise UsageError(f"--rename {old!r} leaves a tensor with no name. Give it a new one.")
        if name:
            limits.check_name("--rename", name)
            is_used = True
        yield replace(tensor, name=name) if name else tensor
    if not is_used:
        raise _idle_error("--rename", old, tensors, "Correct it, or leave it out.")


def _renamed(name: str, old: str, new: str) -> str | None:
    if "*" not in old:
        return name.replace(old, new, 1) if old in name else None
    # fnmatch turns a name down in linear time, where the groups below would backtrack.
    if not fnmatchcase(name, re.sub(r"[?[]", r"[\g<0>]", old)):
        return None
    match = re.fullmatch("(.*?)".join(map(re.escape, old.split("*"))), name, re.DOTALL)
    pieces = iter(match.groups() if match else ())
    return re.sub(r"\*", lambda star: next(pieces), new)


def _idle_error(option: str, pattern: str, tensors: Sequence[Tensor], remedy: str) -> Error:
    shown = listing((tensor.name for tensor in tensors), 3)
    return UsageError(f"{option} {pattern!r} matches none of the names, such as {shown}. {remedy}")

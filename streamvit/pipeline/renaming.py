"""The user's own edits to a source's names: --only, --drop and --rename."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from streamvit import stages
from streamvit.errors import Error, listing
from streamvit.formats.headers import check_name
from streamvit.pipeline.ledger import Ledger
from streamvit.tensor import Tensor


def choose_tensors(
    tensors: Sequence[Tensor], only: Sequence[str], drop: Sequence[str], ledger: Ledger
) -> list[Tensor]:
    wanted, unwanted = _matching("--only", only, tensors), _matching("--drop", drop, tensors)
    for tensor in tensors:
        if tensor.name in unwanted:
            ledger.drop(tensor, "--drop names it")
        elif only and tensor.name not in wanted:
            ledger.drop(tensor, "--only does not name it")
    if chosen := [tensor for tensor in tensors if tensor.name not in ledger.dropped]:
        return chosen
    raise Error("--only and --drop leave no tensor to write. Check their patterns.")


def _matching(option: str, globs: Sequence[str], tensors: Sequence[Tensor]) -> set[str]:
    names = set()
    for glob in globs:
        found = {tensor.name for tensor in tensors if fnmatchcase(tensor.name, glob)}
        if not found:
            raise _idle_error(option, glob, tensors, "A pattern covers a whole name: 'head.*'.")
        names |= found
    return names


def rename(tensors: Sequence[Tensor], renamings: Sequence[tuple[str, str]]) -> list[Tensor]:
    """Each renaming sees the names that those before it gave."""
    for old, new in renamings:
        names = [_renamed(tensor.name, old, new) for tensor in tensors]
        if all(name is None for name in names):
            raise _idle_error("--rename", old, tensors, "Correct it, or leave it out.")
        if "" in names:
            raise Error(f"--rename {old!r} leaves a tensor with no name. Give it a new one.")
        for name in filter(None, names):
            check_name("--rename", name)
        tensors = [
            replace(tensor, name=name or tensor.name)
            for tensor, name in zip(tensors, names, strict=True)
        ]
    return list(stages.distinct(tensors))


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
    examples = listing((tensor.name for tensor in tensors), most=3)
    return Error(f"{option} {pattern!r} matches none of the names, such as {examples}. {remedy}")

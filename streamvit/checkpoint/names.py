"""The user's own edits to a source's names: --only, --drop and --rename."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from streamvit.errors import Error, UsageError, listing
from streamvit.io import limits
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor, stages

_EXAMPLES = 4  # Enough for `listing` to show three, and to say that there are more.


def only_and_drop(
    tensors: Iterable[Tensor], only: Sequence[str], drop: Sequence[str], ledger: Ledger
) -> Iterator[Tensor]:
    examples: list[str] = []
    used: set[str] = set()
    chosen = 0
    for tensor in _sampling(tensors, examples):
        matching = {glob for glob in (*only, *drop) if fnmatchcase(tensor.name, glob)}
        used |= matching
        if not matching.isdisjoint(drop):
            ledger.drop(tensor, "--drop names it")
        elif only and not matching:
            ledger.drop(tensor, "--only does not name it")
        else:
            chosen += 1
            yield tensor
    for option, globs in [("--only", only), ("--drop", drop)]:
        if idle := [glob for glob in globs if glob not in used]:
            raise _idle_error(option, idle[0], examples, "A pattern covers a whole name: 'head.*'.")
    if not chosen:
        raise UsageError("--only and --drop leave no tensor to write. Check their patterns.")


def rename(tensors: Iterable[Tensor], renamings: Sequence[tuple[str, str]]) -> Iterator[Tensor]:
    """Apply --rename. Each renaming sees the names that those before it gave."""
    for old, new in renamings:
        tensors = _rename(tensors, old, new)
    yield from stages.distinct(tensors)


def _rename(tensors: Iterable[Tensor], old: str, new: str) -> Iterator[Tensor]:
    examples: list[str] = []
    is_used = False
    for tensor in _sampling(tensors, examples):
        name = _renamed(tensor.name, old, new)
        if name == "":
            raise UsageError(f"--rename {old!r} leaves a tensor with no name. Give it a new one.")
        if name:
            limits.check_name("--rename", name)
            is_used = True
        yield replace(tensor, name=name) if name else tensor
    if not is_used:
        raise _idle_error("--rename", old, examples, "Correct it, or leave it out.")


def _renamed(name: str, old: str, new: str) -> str | None:
    if "*" not in old:
        return name.replace(old, new, 1) if old in name else None
    # fnmatch turns a name down in linear time, where the groups below would backtrack.
    if not fnmatchcase(name, re.sub(r"[?[]", r"[\g<0>]", old)):
        return None
    match = re.fullmatch("(.*?)".join(map(re.escape, old.split("*"))), name, re.DOTALL)
    pieces = iter(match.groups() if match else ())
    return re.sub(r"\*", lambda star: next(pieces), new)


def _sampling(tensors: Iterable[Tensor], examples: list[str]) -> Iterator[Tensor]:
    """Note the first few names as they pass, for the message on a pattern that matches none."""
    for tensor in tensors:
        if len(examples) < _EXAMPLES:
            examples.append(tensor.name)
        yield tensor


def _idle_error(option: str, pattern: str, examples: Sequence[str], remedy: str) -> Error:
    shown = listing(examples, most=_EXAMPLES - 1)
    return UsageError(f"{option} {pattern!r} matches none of the names, such as {shown}. {remedy}")

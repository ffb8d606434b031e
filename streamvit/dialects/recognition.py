"""Tell a checkpoint's dialect and model from its tensors' names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from streamvit.dialects import patterns
from streamvit.dialects.model import Model
from streamvit.dialects.rules import Condition, Table
from streamvit.errors import Error, listing, nearest

# torch.compile, FSDP and activation checkpointing put these at any level of a name.
_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|(fsdp|checkpoint)_wrapped_module|fpw_module)\.")
_MOST_PREFIX_LEVELS = 6


@dataclass(frozen=True)
class Recognition:
    tables: Sequence[Table]  # Those that fit equally, the likeliest first.
    prefix: str  # That DataParallel or a training harness put before the names.

    def unwrap(self, name: str) -> str:
        """The name as the dialect has it, or nothing for one outside the prefix."""
        name = _WRAPPERS.sub("", name)
        return name.removeprefix(self.prefix) if name.startswith(self.prefix) else ""

    def wrappers(self, model: Model) -> str:
        """Those that were taken off the model's names, quoted."""
        origins = (origin for tensor in model.tensors.values() for origin in tensor.origins)
        found = (wrapper[0] for origin in origins for wrapper in _WRAPPERS.finditer(origin))
        return listing(filter(None, dict.fromkeys([self.prefix, *found])))


def recognise(names: Sequence[str], tables: Sequence[Table]) -> Recognition:
    """The tables that know the most names; of equals, those that miss the least."""
    recognition, names_known, share_of_rules = Recognition((), ""), -1, 0.0
    for prefix in _prefixes([_WRAPPERS.sub("", name) for name in names]):
        unwrapped = map(Recognition((), prefix).unwrap, names)
        counts = Counter(spelling for name in unwrapped for spelling, _ in patterns.readings(name))
        fits = [_fit(table, counts) for table in tables]
        best = max(fits)
        if best[0] > names_known:
            names_known, share_of_rules = best
            tied = [table for table, fit in zip(tables, fits, strict=True) if fit == best]
            recognition = Recognition(sorted(tied, key=lambda table: table.borrows), prefix)
        if names_known == len(names):
            break
    # Either is enough: a checkpoint may lack a whole part, or be mostly optimizer state.
    if names_known > len(names) / 2 or share_of_rules > 1 / 2:
        return recognition
    raise _stranger_error(names, recognition, names_known)


def _prefixes(names: Sequence[str]) -> list[str]:
    """None, and then each that a third of the names have, the shortest first."""
    counts = Counter(
        name[: end.end()]
        for name in names
        for end, _ in zip(re.finditer(r"[./]", name), range(_MOST_PREFIX_LEVELS), strict=False)
    )
    return ["", *sorted((each for each in counts if 3 * counts[each] >= len(names)), key=len)]


def _fit(table: Table, counts: Counter[str]) -> tuple[int, float]:
    """How many of the names it knows, and what share of the rules that it needs they meet."""
    known = sum(counts[spelling] for spelling in table.by_name.exact_spellings)
    if not known:
        return 0, 0
    met = {
        slot.name
        for rule in (*table.rules, *table.fallbacks)
        if any(spelling in counts for spelling in patterns.spellings(rule.pattern))
        for slot in rule.slots
    }
    needed = [rule for rule in table.rules if not rule.group and rule.condition == Condition()]
    return known, sum(rule.slots[0].name in met for rule in needed) / max(len(needed), 1)


def _stranger_error(names: Sequence[str], closest: Recognition, names_known: int) -> Error:
    table = closest.tables[0]
    if not names_known:  # Then all the tables are tied, and a likeness must decide.
        owners = {each: table for table in closest.tables[::-1] for each in _examples(table)}
        table = owners.get(nearest(names[0], owners, likeness=0) or "", table)
    unknown = [name for name in names if not table.by_name.find(closest.unwrap(name))] or names
    return Error(
        f"The names in this checkpoint fit no model that streamvit knows. The closest is the "
        f"{table}, which knows {names_known} of the {len(names)}, and not {listing(unknown, 3)}. "
        f"Its nearest rule is {nearest_rule(table, unknown[0])!r}. Adapt the names with --rename, "
        "--only or --recipe, or convert the checkpoint with its names unchanged, without --target."
    )


def nearest_rule(table: Table, name: str) -> str:
    examples = _examples(table)
    return examples.get(nearest(name, examples, likeness=0) or "", "")


def _examples(table: Table) -> dict[str, str]:
    return {patterns.spell(rule.pattern, 0): rule.pattern for rule in table.rules}

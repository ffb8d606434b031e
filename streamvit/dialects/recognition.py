"""Tell a checkpoint's dialect and model from its tensors' names."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from streamvit.dialects import patterns
from streamvit.dialects.catalogue import dialects
from streamvit.dialects.rules import Rule, Table
from streamvit.errors import Error, listing


@dataclass(frozen=True)
class _Fit:
    table: Table
    names_known: int
    share_of_rules: float  # Of those that are not optional.


def recognise(names: Sequence[str]) -> Table:
    """The table that knows the most names; of equals, the one that misses the least."""
    tables = [table for dialect in dialects().values() for table in dialect.tables.values()]
    fits = [_fit(table, names) for table in tables]
    best = max(fits, key=lambda fit: (fit.names_known, fit.share_of_rules))
    # Either is enough: a checkpoint may lack a whole part, or be mostly optimizer state.
    if best.names_known > len(names) / 2 or best.share_of_rules > 1 / 2:
        return best.table
    raise Error(
        f"The names in this checkpoint, such as {listing(names, most=3)}, fit no model that "
        f"streamvit knows ({', '.join(f'{table.dialect} {table.model}' for table in tables)}). "
        "Leave --target out to convert it with its names unchanged."
    )


def _fit(table: Table, names: Sequence[str]) -> _Fit:
    found = filter(None, map(table.by_name.find, names))
    used = [entry.pattern for entry, _ in found if isinstance(entry, Rule)]
    required = {rule.pattern for rule in table.rules if not rule.optional}
    return _Fit(table, len(used), len(required.intersection(used)) / max(len(required), 1))


def nearest_rule(table: Table, name: str) -> str:
    by_spelling = {patterns.spell(rule.pattern, 0): rule.pattern for rule in table.rules}
    [nearest] = get_close_matches(name, by_spelling, n=1, cutoff=0)
    return by_spelling[nearest]

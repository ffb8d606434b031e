"""Find the tables that a source's names may be of. Its config's `model_type` is believed first."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

from streamvit.dialects.configs import Config, model_types
from streamvit.dialects.read import Recognised, unwrap
from streamvit.dialects.table import Condition, Rule, Table
from streamvit.errors import Error, listing, nearest
from streamvit.models import patterns
from streamvit.models.patterns import Census

WAY_OUT = "leave --target out"  # What a user does to convert a model that is not known.

_MOST_PREFIX_LEVELS = 6
_BODY = "model."  # transformers has a language model under this, unless it has no head.

# For a table: how many of its parts the config rules out, negated, and how many it names.
_Belief = Callable[[Table], tuple[int, int]]
# That first number, the names that it knows, the share of its needs that they meet, and the second.
_Merit = tuple[int, int, float, int]


def recognise_names(
    names: Sequence[str],
    tables: Sequence[Table],
    config: Config,
    earlier: Recognised | None = None,
    *,
    is_edited: bool = False,
) -> Recognised:
    """Find the closest tables, unless `earlier` has them for the same names.

    The config is in transformers' form. With `is_edited`, what is left of the model may be of a
    plainer family than that says.
    """
    if earlier and (earlier.names, earlier.is_edited) == (names, is_edited):
        return earlier
    config = model_types.resolved(config)
    belief = cache(partial(_belief, config, is_edited))
    candidates, best_prefix, best = list[Table](), "", (-len(tables), -1, 0.0, 0)
    for prefix in _prefixes(names):
        census = patterns.census_of(unwrap(name, prefix) for name in names)
        merit = cache(partial(_merit, belief, census))
        varied = tables
        if max(map(merit, tables))[:2] != (0, len(names)):
            varied = [each.best_variant(merit) if merit(each)[1] else each for each in tables]
        if (top := max(map(merit, varied)))[:2] > best[:2]:
            best_prefix, best = prefix, top
            tied = (table for table in varied if merit(table) == top)
            candidates = sorted(tied, key=lambda table: table.borrows)
        if best[:2] == (0, len(names)):
            break
    ruled_out, names_known, share_of_rules, _ = best
    # Either is enough: a checkpoint may lack a whole part, or be mostly optimizer state.
    is_known = not ruled_out and (names_known > len(names) / 2 or share_of_rules > 1 / 2)
    return Recognised(names, is_edited, candidates, best_prefix, names_known, is_known)


def _belief(config: Config, is_edited: bool, table: Table) -> tuple[int, int]:
    stated = model_types.nodes_for(table.family, config) if table.types else {}
    ruled_out = named = 0
    for scope, node in stated.items():
        if (types := table.types.get(scope)) and (kind := model_types.type_of(node)):
            is_open = "*" in types and (is_edited or model_types.is_foreign(node))
            named += kind in types
            ruled_out += kind not in types and not is_open
    return -ruled_out, named


def _merit(belief: _Belief, census: Census, table: Table) -> _Merit:
    entries = list(table.by_name.meet(census))
    rules = {id(each): each for each in entries if isinstance(each, Rule)}.values()
    met = {slot.name for rule in rules for slot in rule.slots}
    needed = [rule for rule in table.rules if not rule.group and rule.condition == Condition()]
    share = sum(rule.slots[0].name in met for rule in needed) / max(len(needed), 1)
    ruled_out, named = belief(table)
    return ruled_out, len(entries), share, named if entries else 0


def _prefixes(names: Sequence[str]) -> Iterator[str]:
    """Yield the empty prefix, and then each that a third of the names have, shortest first."""
    yield ""
    names, common = [unwrap(name, "") for name in names], list[str]()
    for levels in range(1, _MOST_PREFIX_LEVELS + 1):
        found = map(re.compile(rf"(?:[^./]*[./]){{{levels}}}").match, names)
        counts = Counter(each[0] for each in found if each)
        if not (more := [each for each in counts if 3 * counts[each] >= len(names)]):
            break
        common += more
    yield from sorted(common, key=len)


def _is_body_of(table: Table, names: Sequence[str]) -> bool:
    is_possible = table.family.kind == "language" and "embed_tokens.weight" in names
    return is_possible and all(table.by_name.find(_BODY + name) for name in names)


def unknown_model_error(found: Recognised, tables: Sequence[Table], way_out: str) -> Error:
    """Say why the names fit none of the tables, and which comes closest."""
    names, closest, prefix = found.names, found.closest, found.prefix
    if any(_is_body_of(table, names) for table in tables):
        return Error(
            "These are the names of a language model that transformers saved without its head, as "
            "it does an embedding model, and streamvit knows only the whole. If the head is tied "
            f"to the embedding, add --rename '*={_BODY}*'. Or {way_out} to convert it with its "
            "names unchanged."
        )
    table, names_known = closest[0], found.names_known
    if not names_known:  # Then all the tables are tied, and a likeness must decide.
        owners = {each: table for table in closest[::-1] for each in _examples(table)}
        table = owners.get(nearest(names[0], owners, cutoff=0) or "", table)
    unknown = [name for name in names if not table.by_name.find(unwrap(name, prefix))] or names
    return Error(
        f"The names in this checkpoint fit no model that streamvit knows. The closest is the "
        f"{table}, which knows {names_known} of the {len(names)}, and not {listing(unknown, 3)}. "
        f"Its nearest rule is {nearest_rule(table, unknown[0])!r}. Adapt the names with --rename, "
        f"--only or --recipe, or {way_out} to convert it with its names unchanged."
    )


def nearest_rule(table: Table, name: str) -> str:
    examples = _examples(table)
    return examples.get(nearest(name, examples, cutoff=0) or "", "")


def _examples(table: Table) -> dict[str, str]:
    return {patterns.spell(rule.pattern, {}): rule.pattern for rule in table.rules}

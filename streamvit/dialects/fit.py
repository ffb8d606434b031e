"""Choose the target's table for a model, and settle what is left out and what is made up."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from typing import Self

from streamvit.dialects import settings
from streamvit.dialects.catalogue import Catalogue, Dialect
from streamvit.dialects.misfit import Misfit
from streamvit.dialects.read import Detected
from streamvit.dialects.table import Constant, Rule, Table
from streamvit.errors import Error, UsageError, listing
from streamvit.ledger import Ledger
from streamvit.models import patterns
from streamvit.models.family import Family
from streamvit.models.model import Facts, Header, Model, within
from streamvit.tensor import Tensor, in_memory

_MOST_COUNTED = 50


@dataclass(frozen=True)
class Fit:
    """How the source's model goes into a table: the target's, or without a target its own."""

    source: Detected
    table: Table
    model: Model  # As the table will write it.
    keeps_names: bool = False
    part: str = ""  # The prefix of the source's part that the table is for.
    dropped: Mapping[str, str] = field(default_factory=dict)  # By canonical name, the reason.
    generated: Sequence[Tensor] = ()
    omits_head: bool = False  # It is tied, and the output's loader will take the embedding for it.

    @classmethod
    def keeping_names(cls, source: Detected) -> Self:
        return cls(source, source.table, source.model, keeps_names=True)

    @property
    def is_tied(self) -> bool:
        """Is the head tied to the embedding? Once steps/ties.py has run, a stored head is not."""
        return bool(self.source.ties)

    @property
    def facts_before(self) -> Facts:
        return within(self.part, self.source.model.facts)

    def block_of(self, name: str) -> int | None:
        """Find the block that a name of the output goes with in a pipeline, if a rule knows it."""
        stack = self.model.family.stack
        match self.source.find(name) if self.keeps_names else self.table.by_name.find(name):
            case (Rule(stack=patterns.BLOCK), _):
                raise UsageError(
                    f"{name!r} holds all blocks in one. To divide them, give a --target."
                )
            case (Rule() | Constant() as entry, {patterns.BLOCK: index}) if entry.scope == stack:
                return int(index)
            case (Rule() as rule, _):
                return 0 if rule.slots[0].early else self.model.depth(stack) - 1
            case (Constant(), _):
                return 0
        return None


_Trial = tuple[Fit, list[str]]  # With one objection for each fault: the fewest mark the closest.


def fit_target(
    source: Detected, dialect: Dialect, given: Facts, catalogue: Catalogue, *, whole: bool = False
) -> Fit | Misfit:
    """Choose the dialect's table that loses the least. With `whole`, the model must fill it."""
    family, model = source.model.family, source.model.knowing_everywhere(given)
    choices = [
        (prefix, table)
        for table in dialect.tables
        for prefix, member in family.members.items()
        if _is_for(table, member) and prefix not in model.absent
        if prefix or not (whole and model.absent)
    ]
    instead = dialect.advice_for(family)
    if not choices:
        left = [part for prefix, part in family.parts.items() if prefix not in model.absent]
        wanted = left[0] if len(left) == 1 and left[0].kind else family
        lack = f"The source is a {source.table}, and the {dialect.name} dialect has no {wanted}."
        able = f"The targets that have one are: {_able(wanted, catalogue)}."
        return Misfit(Error(f"{lack} {able}{instead}"))
    trials = (_best_trial(source, model, *choice, catalogue) for choice in choices)
    best, objections = min(trials, key=_cost)
    if objections:
        return Misfit(Error(f"The source is a {_named(model)}. {objections[0]}{instead}"))
    return best


def holds(dialect: Dialect, family: Family) -> bool:
    """Can the dialect write a model of this family?"""
    return any(_is_for(table, family) for table in dialect.tables)


def _is_for(table: Table, family: Family) -> bool:
    if not (table.is_target and table.family.name == family.name):
        return False
    return _with_parts_of(family, table).family.lineup == family.lineup


def _with_parts_of(family: Family, table: Table) -> Table:
    if table.family.lineup == (own := family.lineup):
        return table
    return table.best_variant(lambda each: (len(each.family.lineup.items() & own.items()),))


def _best_trial(
    source: Detected, model: Model, part: str, table: Table, catalogue: Catalogue
) -> _Trial:
    family = model.family.members[part]
    trial = cache(partial(_try, source, model, part, catalogue=catalogue))

    def merit(variant: Table) -> tuple[int, ...]:
        is_same = variant.family.lineup == family.lineup
        return (1, *(-each for each in _cost(trial(variant)))) if is_same else (0,)

    return trial(_with_parts_of(family, table).best_variant(merit))


def _cost(trial: _Trial) -> tuple[int, ...]:
    """Rank a trial by its losses. Between Llama's table and Phi-3's, the model's type decides."""
    fit, objections = trial
    types, facts = fit.table.types.items(), fit.model.facts
    named = sum(facts.get(f"{scope}architecture") in each for scope, each in types)
    return len(objections), len(fit.dropped), len(fit.generated), len(fit.model.absent), -named


def _named(model: Model) -> str:
    members = model.family.members.items()
    whole, *parts = (str(model.facts.get(f"{at}architecture") or each) for at, each in members)
    return f"{whole}, of a {' and a '.join(parts)}" if parts else whole


def drop_and_generate(tensors: Iterable[Tensor], fit: Fit, ledger: Ledger) -> Iterator[Tensor]:
    """Leave out the canonical tensors that the target has no place for, and add its defaults."""
    for tensor in tensors:
        if tensor.name in fit.dropped:
            ledger.drop(tensor, fit.dropped[tensor.name])
        else:
            yield replace(tensor, name=tensor.name.removeprefix(fit.part)) if fit.part else tensor
    yield from map(ledger.make, fit.generated)


def _able(family: Family, catalogue: Catalogue) -> str:
    return ", ".join(name for name, dialect in catalogue.items() if holds(dialect, family))


def _try(source: Detected, whole: Model, part: str, table: Table, catalogue: Catalogue) -> _Trial:
    dropped, objections = {}, []
    rest = [name for name in whole.headers if not name.startswith(part)]
    if all(whole.headers[name].slot.spare for name in rest):
        dropped = dict.fromkeys(rest, f"{table.dialect} takes the {part[:-1]} part alone")
    else:
        parts = " and ".join(dict.fromkeys(name.partition(".")[0] for name in rest))
        objections += _MOST_COUNTED * [
            f"{table.dialect} has no place for the {parts} parts of this {whole.family}. The "
            f"targets that have are: {_able(whole.family, catalogue)}. Or add --part {part[:-1]}."
        ]
    model = whole.part(part) if part else whole

    tower = model.family.tower
    if f"{tower}global_pool" in model.facts:
        norms = [name for name in model.headers if name.startswith(f"{tower}norm.")]
        dropped |= {part + name: "--global-pool has no use for it" for name in norms}
        facts = {fact: each for fact, each in model.facts.items() if fact != f"{tower}pooling"}
        model = replace(model.without(norms), facts=facts)
        if not any(rule.slots[0].name == f"{tower}pool_norm.weight" for rule in table.rules):
            objections.append(
                f"{table.dialect} has no norm after the mean of the patches for a {model.family}. "
                "Leave --global-pool out, or choose another target."
            )
    defaults = {tensor.name: (tensor, header) for tensor, header in _defaults(model, table)}
    model = model.holding({name: header for name, (_, header) in defaults.items()})

    homeless = dict(_homeless(model, table))
    dropped |= {part + name: reason for name, reason in homeless.items()}
    needed: dict[str, str] = {}  # The first tensor of each slot.
    for header in (model.headers[name] for name in homeless):
        if not header.slot.spare:
            needed.setdefault(header.slot.name, header.origin)
    objections += [
        f"{table.dialect} has no place for {origin!r}, and without it the model would "
        "compute something else. Choose another target."
        for origin in needed.values()
    ]
    model = model.without(homeless)
    missing = list(islice(table.missing(model), _MOST_COUNTED))
    objections += len(missing) * [
        f"{table.dialect} needs {listing(missing)}, which this model lacks. Choose another target."
    ]
    generated = [tensor for name, (tensor, _) in defaults.items() if name not in homeless]
    fit = Fit(source, table, model, part=part, dropped=dropped, generated=generated)
    refusals = (note.text for note in settings.notes(model, table) if note.kind == "refuse")
    return fit, [*objections, *refusals]


def _homeless(model: Model, table: Table) -> Iterator[tuple[str, str]]:
    """Yield the tensors that the table does not write, each with the reason."""
    writers = table.writers(model)
    # The settings under which a rule that is idle now would write.
    switches = {
        slot.name: term.removeprefix(table.family.tower or "")
        for rule in table.rules
        for term in rule.condition.when
        for slot in rule.slots
        if "=" in term
    }
    for name, header in model.headers.items():
        slot = header.slot
        lost = [each for each in slot.follows if each in model.headers and each not in writers]
        if slot.name in switches and slot.name not in writers:
            yield name, f"{table.dialect} takes it only with --set {switches[slot.name]}"
        elif slot.name not in writers:
            yield name, f"{table.dialect} has no place for it"
        elif lost:
            yield name, f"it needs {model.headers[lost[0]].origin}, which is left out"


def _defaults(model: Model, table: Table) -> Iterator[tuple[Tensor, Header]]:
    facts = {**table.facts, **model.facts}
    for rule in table.rules:
        conditions = (rule.condition, rule.defaults_when)
        if rule.default is None or not all(each.holds(model) for each in conditions):
            continue
        for numbers in rule.places(model):
            for name, slot in zip(rule.canonical_names(numbers), rule.slots, strict=True):
                shape = tuple(facts.get(size, -1) for size in slot.sizes)
                is_known = all(type(size) is int and size >= 0 for size in shape)
                if is_known and name not in model.headers:
                    array = in_memory.filled(rule.default, model.weight_dtype, shape)
                    reason = f"all {rule.default:g}, as a new model has it"
                    tensor = Tensor(name, array, (), generated=reason)
                    yield tensor, Header.of(tensor, slot, numbers)

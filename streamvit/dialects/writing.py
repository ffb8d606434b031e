"""From a canonical model to a target's tensors, and the target's advice on loading them."""

import re
from collections.abc import Iterator

from streamvit import stages
from streamvit.dialects import patterns
from streamvit.dialects.canonical import slots_of
from streamvit.dialects.catalogue import dialects, targets
from streamvit.dialects.reading import Model
from streamvit.dialects.rules import Rule, Table
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor

_FACT = re.compile(r"\{([\w.]+)\}")


def target_table(model: Model, target: str) -> Table:
    kind = model.table.model
    table = dialects()[target].tables.get(kind)
    if table is None:
        able = [name for name in targets() if kind in dialects()[name].tables]
        raise Error(
            f"The source is a {model.table}, and the {target} dialect has no {kind}. "
            f"The targets that have one are: {', '.join(able)}."
        )
    if missing := listing(table.missing(model.tensors, model.facts)):
        raise Error(f"{target} needs {missing}, which this model has not. Choose another target.")
    return table


def write_model(model: Model, table: Table, ledger: Ledger) -> Iterator[Tensor]:
    rules: dict[str, Rule] = {}

    def members() -> Iterator[stages.Member]:
        for tensor in model.tensors.values():
            found = table.by_canonical_name.find(tensor.name)
            if found is None:
                _leave_out(tensor, table, ledger)
                continue
            (rule, slot), index = found
            name = patterns.spell(rule.pattern, index)
            rules[name] = rule
            yield stages.Member(tensor, name, rule.slots.index(slot), len(rule.slots))

    for tensor in stages.fuse(members()):
        yield _rearrange(tensor, rules.pop(tensor.name), model)


def _leave_out(tensor: Tensor, table: Table, ledger: Ledger) -> None:
    slot = slots_of(table.model).get(tensor.name)
    if not (slot and slot.spare):
        raise Error(
            f"{table.dialect} has no place for {tensor.origins[0]!r}, and without it the model "
            "would compute something else. Choose another target."
        )
    ledger.drop(tensor, f"{table.dialect} has no place for it")


def _rearrange(tensor: Tensor, rule: Rule, model: Model) -> Tensor:
    if rule.layout is None:
        return tensor
    known = {
        fact.removeprefix(rule.scope): value
        for fact, value in model.facts.items()
        if fact.startswith(rule.scope) and isinstance(value, int)
    }
    return rule.layout.apply(tensor, known)


def advise(model: Model, table: Table) -> Iterator[str]:
    """The notes whose condition holds, and all of whose facts are known."""
    truths = {*model.tensors, *(f"{fact}={value}" for fact, value in model.facts.items())}
    for note in table.notes:
        applies = (note.when is None or note.when in truths) and note.unless not in truths
        if applies and all(fact in model.facts for fact in _FACT.findall(note.text)):
            yield _FACT.sub(lambda match: str(model.facts[match[1]]), note.text)

"""What a target's table has to say of a model."""

from collections.abc import Iterator

from streamvit.dialects.model import QUOTED_FACT, Model, within
from streamvit.dialects.rules import Table


def refusals(model: Model, table: Table) -> Iterator[str]:
    return _notes(model, table, refuses=True)


def notes(model: Model, table: Table) -> Iterator[str]:
    return _notes(model, table, refuses=False)


def differences(model: Model, table: Table, *, configured: bool) -> Iterator[str]:
    """What the weights do not say. `configured` is for an output whose config.json says it."""
    for fact, remedy in table.remedies.items():
        name = fact.rpartition(".")[2]
        scope, words = fact.removesuffix(name), name.replace("_", " ")
        if not any(each.startswith(scope) for each in model.tensors):
            continue
        value, usual = model.facts.get(fact), table.facts.get(fact)
        if value is None and usual is not None:
            how = f"Give another with --set {name}=..." if configured else "Check that it is right."
            yield f"The source does not state its {words}, and {table.dialect} takes {usual}. {how}"
        elif value != usual and not configured:
            contrast = f", and the default in {table.dialect} is {usual}" if usual else ""
            if filled := _fill(remedy, scope, model, table):
                yield f"The source's {words} is {value}{contrast}. {filled}"


def _notes(model: Model, table: Table, *, refuses: bool) -> Iterator[str]:
    for note in table.notes:
        is_absent = note.scope.startswith(model.absent)
        if note.refuses == refuses and not is_absent and note.condition.holds(model):
            yield from filter(None, [_fill(note.text, note.scope, model, table)])


def _fill(text: str, scope: str, model: Model, table: Table) -> str | None:
    """None unless every fact that the text quotes is known."""
    facts = within(scope, model.facts)
    if not all(fact in facts for fact in QUOTED_FACT.findall(text)):
        return None
    return QUOTED_FACT.sub(lambda fact: str(table.spelled(fact[1], facts[fact[1]])), text)

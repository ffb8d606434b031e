"""From a canonical model to a table's tensors."""

from collections.abc import Iterator

from streamvit import stages
from streamvit.dialects import padding, patterns
from streamvit.dialects.constants import OPERATIONS
from streamvit.dialects.fitting import weight_dtype
from streamvit.dialects.model import Model, within
from streamvit.dialects.rules import Rule, Table
from streamvit.errors import Error
from streamvit.tensor import Tensor


def write_model(model: Model, table: Table) -> Iterator[Tensor]:
    """The table must have a place for every tensor."""
    writers = table.writers(model)
    rules: dict[str, Rule] = {}

    def members() -> Iterator[stages.Member]:
        for tensor in model.tensors.values():
            slot, index = model.kind.locate(tensor.name)
            rule = writers[slot.name]
            name = patterns.spell(rule.pattern, index)
            if rules.setdefault(name, rule) is not rule or rule.is_stacked:
                raise Error(f"{table.dialect} has more than one tensor for {name!r}. Correct it.")
            yield stages.Member(tensor, name, rule.slots.index(slot), len(rule.slots))

    for tensor in stages.fuse(members()):
        yield rearrange(tensor, rules[tensor.name], model)
    yield from _constants(model, table)


def rearrange(tensor: Tensor, rule: Rule, model: Model) -> Tensor:
    if rule.padding and rule.padding.condition.holds(model):
        tensor = padding.pad(tensor, rule.padding)
    if rule.layout is None:
        return tensor
    facts = within(rule.scope, model.facts)
    return rule.layout.apply(tensor, {name: n for name, n in facts.items() if type(n) is int})


def _constants(model: Model, table: Table) -> Iterator[Tensor]:
    for constant in table.constants:
        if not constant.condition.holds(model):
            continue
        try:
            facts = within(constant.scope, model.facts)
            array = OPERATIONS[constant.operation](facts, weight_dtype(model))
        except KeyError as error:
            raise Error(
                f"{table.dialect} makes {constant.pattern!r} from the model's {error.args[0]}, "
                "which is not known. Give its rule a `when`."
            ) from None
        if array is not None:
            count = model.depth(constant.scope) if patterns.INDEX in constant.pattern else 1
            for index in range(count):
                name = patterns.spell(constant.pattern, index)
                yield Tensor(name, array, (), generated=f"a constant that {table.dialect} needs")

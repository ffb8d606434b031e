"""The stage from canonical tensors to a dialect's, with the constants that its consumer needs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamvit.dialects import apply
from streamvit.dialects.read import Detected, sizes_for, to_canonical
from streamvit.dialects.table import Rule, Table
from streamvit.errors import UsageError
from streamvit.ledger import Ledger
from streamvit.models import patterns, positions
from streamvit.models.model import Facts, Model, within
from streamvit.tensor import Tensor, in_memory, stages
from streamvit.tensor.arrays import Array
from streamvit.tensor.dtypes import DType

_FLASH_HEAD_WIDTHS = (8, 16, 32, 64, 128)


def write(
    tensors: Iterable[Tensor], model: Model, table: Table, dtype: DType | None
) -> Iterator[Tensor]:
    """Yield the table's tensors for canonical ones, ready for a cast to `dtype`."""
    writers = table.writers(model)
    rules: dict[str, Rule] = {}

    def members() -> Iterator[stages.Member]:
        for tensor in tensors:
            header = model.headers[tensor.name]
            rule = writers[header.slot.name]
            name = patterns.spell(rule.pattern, header.numbers)
            if rules.setdefault(name, rule) is not rule:
                raise UsageError(
                    f"{table.dialect} has more than one tensor for {name!r}. Correct it."
                )
            layers = model.count(dict(header.slot.counts)[rule.stack]) if rule.stack else 1
            first = header.numbers.get(rule.stack, 0) * len(rule.slots)
            position = first + rule.slots.index(header.slot)
            yield stages.Member(tensor, name, position, layers * len(rule.slots))

    for name, group in stages.gather(members()):
        yield _from_canonical(name, group, rules[name], model, table, dtype)
    yield from _constants(model, table, dtype or model.weight_dtype)


def add_aside(
    tensors: Iterable[Tensor], aside: list[Tensor], source: Detected, keep: bool, ledger: Ledger
) -> Iterator[Tensor]:
    """Yield the tensors, then those set `aside`. One without a rule is dropped unless `keep`."""
    yield from tensors
    unmapped = {tensor.name for tensor in source.unmapped}
    for tensor in sorted(aside, key=lambda tensor: tensor.name in unmapped):
        if tensor.name not in unmapped:
            yield tensor
        elif keep:
            ledger.kept_unmapped.append(tensor.name)
            yield tensor
        else:
            ledger.drop(tensor, "no rule knows it")


def resize_in_place(
    tensors: Iterable[Tensor], source: Detected, model: Model, method: str, dtype: DType | None
) -> Iterator[Tensor]:
    """Resize the position embeddings under their own names, where there is no target."""
    origins = {model.headers[name].origin for name in positions.resized_names(source.model, model)}
    for tensor in tensors:
        match tensor.origin in origins and source.find(tensor.name):
            case (Rule() as rule, numbers):
                members = to_canonical(tensor, rule, numbers, source.model.facts)
                members = positions.widen(members, source.model, model, dtype)
                resized = list(positions.resize(members, source.model, model, method))
                yield _from_canonical(tensor.name, resized, rule, model, source.table, None)
            case _:
                yield tensor


def _from_canonical(
    name: str, group: Sequence[Tensor], rule: Rule, model: Model, table: Table, dtype: DType | None
) -> Tensor:
    if rule.padding and not rule.pads_when.holds(model):
        rule = replace(rule, padding=None)
    sizes = sizes_for(rule, {**table.facts, **model.facts}) if rule.layout else {}
    return apply.forwards(rule, name, group, len(rule.slots), sizes, dtype)


def _constants(model: Model, table: Table, dtype: DType) -> Iterator[Tensor]:
    for constant in table.constants:
        if not constant.condition.holds(model):
            continue
        try:
            facts = within(constant.scope, model.facts)
            array = OPERATIONS[constant.operation](facts, dtype)
        except KeyError as error:
            raise UsageError(
                f"{table.dialect} makes {constant.pattern!r} from the model's {error.args[0]}, "
                "which is not known. Give its rule a `when`."
            ) from None
        if array is not None:
            count = model.depth(constant.scope) if patterns.letters(constant.pattern) else 1
            for index in range(count):
                name = patterns.spell(constant.pattern, {patterns.BLOCK: index})
                yield Tensor(name, array, (), generated=f"a constant that {table.dialect} needs")


def _batch_of_zero_tokens(facts: Facts, dtype: DType) -> Array:
    return in_memory.filled(0, dtype, (facts["batch"], 1, facts["width"]))


def _flash_attention_offsets(facts: Facts, dtype: DType) -> Array | None:
    """List where each image's tokens start, if AITemplate chooses flash attention.

    It is an error to give AITemplate a constant that it does not use.
    """
    batch, tokens = facts["batch"], facts["sequence"]
    if tokens % 2 == 0:
        if tokens >= 512 and batch <= 2:
            return None
        if "heads" not in facts:
            raise UsageError(
                f"With {tokens} tokens, AITemplate's constants depend on the number of heads, "
                "which the weights do not show. Give it with --heads."
            )
        if facts["head_width"] not in _FLASH_HEAD_WIDTHS:
            return None
    if batch * tokens >= 1 << 31:
        raise UsageError(
            f"A batch of {batch} has too many tokens for 32 bits. Choose a smaller one."
        )
    return in_memory.held(np.arange(batch + 1, dtype=np.int32) * tokens)


# From the model's facts and the dtype of its weights. None where the target wants no such tensor.
OPERATIONS: Mapping[str, Callable[[Facts, DType], Array | None]] = {
    "batch-of-zero-tokens": _batch_of_zero_tokens,
    "flash-attention-offsets": _flash_attention_offsets,
}

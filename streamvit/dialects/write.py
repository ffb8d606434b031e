"""The stage from canonical tensors to a dialect's, with the constants that its consumer needs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from streamvit.dialects.layout import pad
from streamvit.dialects.read import Detected, sizes_for, to_canonical
from streamvit.dialects.table import Rule, Table
from streamvit.errors import UsageError
from streamvit.ledger import Ledger
from streamvit.models import patterns, positions
from streamvit.models.model import Facts, Model, within
from streamvit.tensor import Tensor, in_memory, stages
from streamvit.tensor.arrays import Array, wide_enough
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

    for name, parts in stages.gather(members()):
        rule = rules[name]
        if len({part.dtype for part in parts}) > 1:
            parts = list(stages.cast(parts, dtype))
        elif rule.addend:
            parts = [replace(each, array=wide_enough(each.array, dtype)) for each in parts]
        joined = stages.join_each(name, parts, len(rule.slots))
        layers = [_rearrange(each, rule, model, table) for each in joined]
        yield stages.stack(name, layers) if rule.stack else layers[0]
    yield from _constants(model, table, dtype or model.weight_dtype)


def add_aside(
    tensors: Iterable[Tensor], aside: list[Tensor], source: Detected, keep: bool, ledger: Ledger
) -> Iterator[Tensor]:
    """After the others, those that `read` has set aside. `keep` is for those without a rule."""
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
    """Without a target, the positions alone go through canonical form, and keep their names."""
    origins = {model.headers[name].origin for name in positions.resized_names(source.model, model)}
    for tensor in tensors:
        match tensor.origin in origins and source.find(tensor.name):
            case (Rule() as rule, numbers):
                parts = to_canonical(tensor, rule, numbers, source.model.facts)
                parts = positions.widen(parts, source.model, model, dtype)
                resized = list(positions.resize(parts, source.model, model, method))
                yield _rearrange(stages.join(tensor.name, resized), rule, model, source.table)
            case _:
                yield tensor


def _rearrange(tensor: Tensor, rule: Rule, model: Model, table: Table) -> Tensor:
    if rule.padding and rule.padding.condition.holds(model):
        tensor = pad(tensor, rule.padding.axis, rule.padding.sizes)
    if rule.layout:
        tensor = rule.layout.apply(tensor, sizes_for(rule, {**table.facts, **model.facts}))
    return stages.add(tensor, rule.addend)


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
    """Where each image's tokens start, if AITemplate chooses flash attention.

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

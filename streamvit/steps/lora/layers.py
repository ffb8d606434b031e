"""Apply an adapter's change to one tensor of the base."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from sys import intern

from streamvit.checkpoint.adapters.changes import Adapter, Change, Role
from streamvit.errors import Error
from streamvit.steps.lora import experts
from streamvit.steps.lora.base import NUMBER, Changes, Tensors
from streamvit.tensor import Tensor, in_memory, stages
from streamvit.tensor.arrays import Array, Joined, as_type, widened
from streamvit.tensor.boxes import Shape
from streamvit.tensor.dtypes import CASTABLE, DType
from streamvit.tensor.low_rank import with_lengths, with_product


def changed(
    base: Tensor, change: Change, adapter: Adapter, are_transposed: bool | None, dtype: DType | None
) -> Tensor:
    if experts.is_stacked(change):
        return _stack_changed(base, change, adapter, dtype)
    by_role, result = change.by_role, base
    final = dtype if dtype and base.dtype in CASTABLE else base.dtype
    if whole := change.whole:
        # Only the number of tokens or of classes may differ.
        _check(whole, (*whole.shape[:1], *base.shape[1:])[: len(base.shape)], base, adapter)
        result = base.altered(whole.array, f"replaced by {adapter}")
    if by_role.keys() <= {"saved", "base"}:
        return in_dtype(result, final)

    for tensor in (result, *by_role.values()):
        if tensor.dtype not in CASTABLE or 0 in tensor.shape:
            raise Error(
                f"{tensor.origin!r} is {tensor.dtype} {list(tensor.shape)}, and {adapter} can be "
                "merged only in floats. Check that it was trained on this base."
            )
    array = widened(result.array)
    # The trained rows come first, since a tied head's product is added to those too.
    if rows := by_role.get("tokens"):
        _check(rows, (len(change.tokens), *result.shape[1:]), base, adapter)
        if len(result.shape) != 2 or max(change.tokens) >= result.shape[0]:
            raise misfit_error(f"the token {max(change.tokens)}", base, adapter)
        array = _with_rows(array, widened(rows.array), change.tokens)
    if change.has_factors:
        array = _with_factors(replace(result, array=array), change, adapter, are_transposed)
    if bias := by_role.get("bias"):
        _check(bias, result.shape, base, adapter)
        one, row = in_memory.filled(1, DType.FLOAT32, (1, 1)), (1, prod(bias.shape))
        added = widened(bias.array).reshape(row)
        summed = with_product(array.reshape(row), one, added, adapter.strength * change.scale)
        array = summed.reshape(bias.shape)
    return _merged(base, as_type(array, final), adapter)


def _stack_changed(base: Tensor, change: Change, adapter: Adapter, dtype: DType | None) -> Tensor:
    if len(base.shape) != 3 or experts.count_in(change) != base.shape[0]:
        raise misfit_error(f"the number of experts of {change.origin!r}", base, adapter)
    pairs = zip(stages.unstack(base), experts.each_of(change), strict=True)
    each = [changed(expert, own, adapter, False, dtype) for expert, own in pairs]
    return _merged(base, stages.stack(base.name, each).array, adapter)


def _merged(base: Tensor, array: Array, adapter: Adapter) -> Tensor:
    tensor = base.altered(array, f"{adapter} is merged into it")
    return replace(tensor, changed=intern(tensor.changed))  # Thousands of experts share the text.


def by_output(change: Change, outputs: int, base: Tensor, adapter: Adapter) -> dict[Role, Tensor]:
    """Get the tensors of a change that have a row for each of the layer's outputs."""
    by_role = dict(change.by_role)
    by_role.pop("A", None)
    for role, member in by_role.items():
        if role not in ("B", "lengths", "bias", "saved", "base") or member.shape[:1] != (outputs,):
            raise misfit_error(f"{member.name!r} of the shape {list(member.shape)}", base, adapter)
    return by_role


def in_dtype(tensor: Tensor, dtype: DType) -> Tensor:
    is_cast = tensor.dtype in CASTABLE and dtype in CASTABLE
    return replace(tensor, array=as_type(tensor.array, dtype)) if is_cast else tensor


def stores_transposed(adapter: Adapter, changes: Changes, base: Tensors) -> bool | None:
    """Are square layers [in, out], as GPT-2's are? None where the model has both kinds.

    The config has one flag for all layers, which peft saves as the last layer has set it. So the
    layers whose shapes tell are believed first.
    """
    seen = {
        base[name].shape[0] != change.by_role["B"].shape[0]
        for name, change in changes.items()
        if "B" in change.by_role and name in base and _is_oblong(base[name].shape)
        if NUMBER.search(name)  # It is in a block.
    }
    if len(seen) > 1:
        return None
    return seen.pop() if seen else adapter.training.is_transposed or _shows_conv1d(base)


def _shows_conv1d(base: Tensors) -> bool:
    """Do the biases of the blocks' oblong layers all show them to be [in, out]?"""
    biases = (name for name in base if name.endswith(".bias") and NUMBER.search(name))
    layers = ((base.get(name.removesuffix("bias") + "weight"), base[name]) for name in biases)
    oblong = ((weight, bias) for weight, bias in layers if weight and _is_oblong(weight.shape))
    return {bias.shape == weight.shape[1:] for weight, bias in oblong} == {True}


def _is_oblong(shape: Shape) -> bool:
    return len(shape) == 2 and shape[0] != shape[1]


def _with_factors(
    base: Tensor, change: Change, adapter: Adapter, are_transposed: bool | None
) -> Array:
    by_role, shape, is_table = change.by_role, base.shape, "table A" in change.by_role
    a, b = (by_role["table A"], by_role["table B"]) if is_table else (by_role["A"], by_role["B"])
    rank, outputs = a.shape[0], b.shape[0] if b.shape else 0
    if len(shape) < 2:
        raise misfit_error(repr(a.name), base, adapter)
    if is_table or len(shape) > 2:
        is_transposed = is_table
    elif _is_oblong(shape):
        is_transposed = (outputs, a.shape[1]) == shape[::-1]
    elif are_transposed is None:
        raise Error(
            f"The base has layers of both [out, in] and [in, out], and {adapter} does not say "
            f"which {base.origin!r} is. Merge this one with the library that trained it."
        )
    else:
        is_transposed = are_transposed
    outputs, *inputs = shape[::-1] if is_transposed else shape
    _check(a, (rank, *inputs), base, adapter)
    _check(b, (outputs, rank, *[1] * (len(shape) - 2)), base, adapter)

    left = widened(b.array).reshape((outputs, rank))
    right = widened(a.array).reshape((rank, prod(inputs)))
    if is_transposed:
        left, right = right.permute((1, 0)), left.permute((1, 0))
    matrix = widened(base.array).reshape((shape[0], prod(shape[1:])))
    matrix = with_product(matrix, left, right, adapter.strength * change.scale)
    if lengths := by_role.get("lengths"):
        if prod(lengths.shape) != outputs:
            raise misfit_error(repr(lengths.name), base, adapter)
        vector = widened(lengths.array).reshape((outputs,))
        matrix = with_lengths(matrix, vector, of_columns=is_transposed)
    return matrix.reshape(shape)


def _with_rows(table: Array, rows: Array, indices: Sequence[int]) -> Array:
    """Put trained rows into a table. Of a row that is named twice, the last counts."""
    columns, pieces, done = range(table.shape[1]), [], 0
    for index, place in sorted({index: place for place, index in enumerate(indices)}.items()):
        pieces += [table.crop((range(done, index), columns))] if done < index else []
        pieces.append(rows.crop((range(place, place + 1), columns)))
        done = index + 1
    return Joined((*pieces, table.crop((range(done, table.shape[0]), columns))), axis=0)


def _check(member: Tensor, expected: Shape, base: Tensor, adapter: Adapter) -> None:
    if member.shape != expected:
        raise misfit_error(f"{member.name!r} of the shape {list(member.shape)}", base, adapter)


def misfit_error(what: str, base: Tensor, adapter: Adapter) -> Error:
    return Error(
        f"{base.origin!r} has the shape {list(base.shape)}, and {what} in {adapter} does not fit "
        "it. Check that the adapter was trained on this base."
    )

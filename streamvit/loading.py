"""Stream tensors into a live torch module."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamvit import stages
from streamvit.dialects import patterns
from streamvit.dialects.catalogue import Dialect
from streamvit.dialects.rules import Table
from streamvit.dtypes import BY_NAME, CASTABLE
from streamvit.errors import Error, listing
from streamvit.lazy import boxes
from streamvit.lazy.casts import CastOverflowError
from streamvit.lazy.decoder import Decoder
from streamvit.lazy.storage import checksums_of
from streamvit.lazy.workspace import Workspace, allocate
from streamvit.sizes import MIB
from streamvit.tensor import Tensor, overflow_error

_SLAB = 4 * MIB


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """The result of `load_into`. docs/python.md explains the fields."""

    missing_keys: Sequence[str]
    unexpected_keys: Sequence[str]
    generated: Mapping[str, str]
    changed: Mapping[str, str]
    dropped: Mapping[str, str]
    notes: Sequence[str]


def parameters_of(model: Any) -> dict[str, Any]:
    """The module's own tensors, under the names that it saves them by."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise Error(f"load_into takes a torch module, not a {type(model).__name__}.")
    own = {id(each) for each in (*model.parameters(), *model.buffers())}
    state = model.state_dict(keep_vars=True)
    state = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
    for name, parameter in state.items():
        if id(parameter) not in own or parameter.is_meta or torch.nn.parameter.is_lazy(parameter):
            raise Error(
                f"The model's {name!r} has no memory to load into: it is on the meta device, lazy, "
                "or made by a hook. Give it some first, as with model.to_empty(device='cpu')."
            )
    return state


def in_the_models_spelling(dialect: Dialect, names: Collection[str]) -> Dialect:
    """Prefer the aliases that the model has: transformers 5 has other names in memory."""

    def narrowed(table: Table) -> Table:
        fitting = [
            replace(rule, pattern=spelling)
            for rule in table.rules
            for spelling in patterns.spellings(rule.pattern)
            if patterns.spell(spelling, 0) in names
        ]
        return replace(table, rules=[*fitting, *table.rules])

    return replace(dialect, tables=[narrowed(table) for table in dialect.tables])


def load(
    parameters: Mapping[str, Any], source: Sequence[Tensor], strict: bool
) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected names. Every check comes before the first copy."""
    tensors = {tensor.name: tensor for tensor in source}
    loaded = {id(parameters[name]) for name in tensors if name in parameters}
    # A tied parameter has several names, and one of them is enough.
    missing = [name for name, parameter in parameters.items() if id(parameter) not in loaded]
    unexpected = [name for name in tensors if name not in parameters]
    if strict and (missing or unexpected):
        faults = {"the source lacks": missing, "the model has no place for": unexpected}
        found = ", and ".join(f"{fault} {listing(each)}" for fault, each in faults.items() if each)
        raise Error(
            f"Nothing was loaded: {found}. Check `target` and how the model was built, or pass "
            "strict=False."
        )

    fitted = [_fitted(tensors[name], parameters[name]) for name in tensors if name in parameters]
    for checksum in checksums_of(each for tensor in fitted for each in tensor.array.sources()):
        checksum.verify()
    memory = allocate(2 * _SLAB)
    for tensor in fitted:
        try:
            with Decoder() as decoder:
                _copy(tensor, parameters[tensor.name], Workspace(memory, decoder))
        except CastOverflowError:
            raise overflow_error(tensor, remedy="Build the model in a wider dtype.") from None
    return missing, unexpected


def _fitted(tensor: Tensor, parameter: Any) -> Tensor:
    if tensor.shape != tuple(parameter.shape):
        raise Error(
            f"Nothing was loaded: {tensor.name!r} is {list(tensor.shape)} from the source, and "
            f"{list(parameter.shape)} in the model. Check how the model was built, or use "
            "`image_size`, `frames` or `drop`."
        )
    dtype = BY_NAME.get(str(parameter.dtype).removeprefix("torch."))
    if dtype is not tensor.dtype and not (dtype in CASTABLE and tensor.dtype in CASTABLE):
        raise Error(
            f"Nothing was loaded: {tensor.name!r} is {tensor.dtype} from the source, and "
            f"{parameter.dtype} in the model. Only floats are cast, so make the two agree."
        )
    return tensor if dtype is tensor.dtype else next(stages.cast([tensor], dtype))


def _copy(tensor: Tensor, parameter: Any, workspace: Workspace) -> None:
    torch = sys.modules["torch"]
    array = tensor.array
    for box in boxes.tiles(array.shape, _SLAB // array.dtype.size, array.fast_axis):
        out, rest = workspace.carve(boxes.shape_of(box), array.dtype.carrier)
        array.crop(box).read(out, rest)
        values = torch.from_numpy(out.reshape(-1).view(np.uint8)).view(parameter.dtype)
        parameter.detach()[boxes.as_index(box)].copy_(values.reshape(out.shape))

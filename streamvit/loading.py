"""Stream tensors into a live torch module."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from streamvit import stages
from streamvit.dialects import patterns
from streamvit.dialects.catalogue import Dialect
from streamvit.dialects.rules import Table
from streamvit.dtypes import BY_NAME, CASTABLE
from streamvit.errors import Error, listing
from streamvit.lazy.casts import CastOverflowError
from streamvit.lazy.device import Device
from streamvit.lazy.reader import Reader
from streamvit.lazy.storage import checksums_of
from streamvit.sizes import MIB
from streamvit.tensor import Tensor, overflow_error

_BUFFER = 8 * MIB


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
        if id(parameter) not in own or torch.nn.parameter.is_lazy(parameter):
            raise Error(
                f"The model's {name!r} has no memory to load into: it is lazy, or made by a hook. "
                "Run the model once, or remove the hook."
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
    model: Any, parameters: Mapping[str, Any], source: Sequence[Tensor], strict: bool, device: Any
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
    checksums = checksums_of(each for tensor in fitted for each in tensor.array.sources())
    for checksum in checksums:
        if not checksum.file.is_remote:
            checksum.verify()
    with Reader({tensor.name: tensor.array for tensor in fitted}) as reader:
        _fill(model, parameters, fitted, reader, Device(device))
        for checksum in checksums:
            if checksum.file.is_remote:  # To check it first would fetch it twice.
                checksum.verify(fetcher=reader.fetcher)
    return missing, unexpected


def _fill(
    model: Any,
    parameters: Mapping[str, Any],
    tensors: Sequence[Tensor],
    reader: Reader,
    home: Device,
) -> None:
    """What was on the meta device goes to `home`, and joins the model once all is loaded."""
    staged = cache(lambda name: (device := Device(name), device.allocate(_BUFFER)))
    made = {}
    for tensor in tensors:
        out = parameter = parameters[tensor.name]
        if parameter.is_meta:
            out = made[id(parameter)] = home.empty(tensor.shape, tensor.dtype)
        device, memory = staged(out.device)
        try:
            device.fill(tensor.array, out.detach(), reader.workspace(tensor.name, memory))
        except CastOverflowError:
            raise overflow_error(tensor, remedy="Build the model in a wider dtype.") from None
    _adopt(model, made)


def _adopt(model: Any, made: dict[int, Any]) -> None:
    """Put each new tensor in all the places of the one that it replaces, which keeps the ties."""
    parameter_type = sys.modules["torch"].nn.Parameter
    for parameter in model.parameters():
        if id(parameter) in made:
            made[id(parameter)] = parameter_type(made[id(parameter)], parameter.requires_grad)
            vars(made[id(parameter)]).update(vars(parameter))
    places = [
        (module, name, each)
        for module in model.modules()
        for named in (module.named_parameters, module.named_buffers)
        for name, each in named(recurse=False, remove_duplicate=False)
    ]
    for module, name, each in places:
        if id(each) in made:
            setattr(module, name, made[id(each)])


def left_on_meta(model: Any) -> Iterator[str]:
    named = (*model.named_parameters(), *model.named_buffers())
    if names := listing(name for name, each in named if each.is_meta):
        yield f"The source has no values for {names}, which are still on the meta device."


def _fitted(tensor: Tensor, parameter: Any) -> Tensor:
    steps = zip(parameter.shape, parameter.stride(), strict=True)
    if any(size > 1 and not stride for size, stride in steps):
        raise Error(
            f"Nothing was loaded: the model's {tensor.name!r} has no memory for each element, as "
            "it is expanded. Clone it first."
        )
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

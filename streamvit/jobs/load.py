"""Stream a checkpoint into a live torch module."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streamvit.dialects.catalogue import Dialect
from streamvit.dialects.table import Table
from streamvit.engine.loop import fill
from streamvit.engine.sinks.module import BUDGET, ModuleSink
from streamvit.errors import UsageError, listing
from streamvit.io.files import checksums_of
from streamvit.io.remote.paths import Location
from streamvit.jobs.stream import converted
from streamvit.ledger import Ledger
from streamvit.models import patterns
from streamvit.models.patterns import Matcher
from streamvit.options import Options
from streamvit.tensor import Tensor, shards, stages
from streamvit.tensor.device import Device
from streamvit.tensor.dtypes import BY_NAME, CASTABLE
from streamvit.tensor.equality import are_equal


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """The result of `load_into`. docs/python.md explains the fields."""

    missing_keys: Sequence[str]
    unexpected_keys: Sequence[str]
    generated: Mapping[str, str]
    changed: Mapping[str, str]
    dropped: Mapping[str, str]
    notes: Sequence[str]
    warnings: Sequence[str] = ()


def load(
    model: Any, source: Location | Mapping[str, Any], options: Options, strict: bool, device: Any
) -> LoadReport:
    """Fill a torch module from a source. Every check comes before the first copy."""
    parameters, ledger = _parameters_of(model), Ledger()
    if options.target:
        options = replace(options, target=_in_the_models_spelling(options.target, parameters))
    tensors = converted(source, options, ledger)

    missing, unexpected = _match_names(parameters, [each.name for each in tensors], strict)
    _check_ties(parameters, tensors)
    fitted = [_fitted(each, parameters[each.name]) for each in tensors if each.name in parameters]
    # What is on the meta device is made on `device`, and joins the model once all is loaded.
    home, made, places = Device(device), dict[int, Any](), {}
    for tensor in fitted:
        parameter = parameters[tensor.name]
        if parameter.is_meta and id(parameter) not in made:
            is_of_mesh = device is None and shards.is_distributed(parameter)
            chosen = Device(parameter.device_mesh.device_type) if is_of_mesh else home
            made[id(parameter)] = chosen.empty_like(parameter)
        places[tensor.name] = shards.local_shard(made.get(id(parameter), parameter))
    is_whole = all(each.shape == tuple(parameters[each.name].shape) for each in fitted)
    if not is_whole and any(any(checksums_of(each.array.storages())) for each in fitted):
        ledger.note("The source's CRCs were not checked, as this rank read only its own shards.")
    fill(ModuleSink(fitted, places, verifies_checksums=is_whole), BUDGET)
    _adopt(model, made)

    named = (*model.named_parameters(), *model.named_buffers())
    if names := listing(name for name, each in named if each.is_meta):
        ledger.note(f"The source has no values for {names}, which are still on the meta device.")
    return LoadReport(
        missing_keys=missing,
        unexpected_keys=unexpected,
        generated=ledger.generated,
        changed=ledger.changed,
        dropped=ledger.not_written,
        notes=ledger.notes,
        warnings=ledger.warnings,
    )


def _parameters_of(model: Any) -> dict[str, Any]:
    """Return the module's own tensors, under the names that it saves them by."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise UsageError(f"load_into takes a torch module, not a {type(model).__name__}.")
    state = model.state_dict(keep_vars=True)  # First, as it has FSDP put its shards back.
    own = {id(each) for each in (*model.parameters(), *model.buffers())}
    state = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
    for name, parameter in state.items():
        if id(parameter) not in own or torch.nn.parameter.is_lazy(parameter):
            raise UsageError(
                f"The model's {name!r} has no memory to load into: it is lazy, or made by a hook. "
                "Run the model once, or remove the hook."
            )
    return state


def _in_the_models_spelling(dialect: Dialect, names: Collection[str]) -> Dialect:
    """Prefer the aliases that the model has: transformers 5 has other names in memory."""
    census = patterns.census_of(names)

    def narrowed(table: Table) -> Table:
        spelled = [
            replace(rule, pattern=spelling)
            for rule in table.rules
            for spelling in patterns.spellings(rule.pattern)
        ]
        met = set(Matcher((rule.pattern, rule.pattern) for rule in spelled).meet(census))
        return replace(
            table, rules=[*(each for each in spelled if each.pattern in met), *table.rules]
        )

    return dialect.edited(narrowed)


def _match_names(
    parameters: Mapping[str, Any], names: Sequence[str], strict: bool
) -> tuple[list[str], list[str]]:
    """List the missing names and the unexpected ones, and if `strict` refuse any."""
    loaded = {id(parameters[name]) for name in names if name in parameters}
    # A tied parameter has several names, and one of them is enough.
    missing = [name for name, parameter in parameters.items() if id(parameter) not in loaded]
    unexpected = [name for name in names if name not in parameters]
    if strict and (missing or unexpected):
        faults = {"the source lacks": missing, "the model has no place for": unexpected}
        found = ", and ".join(f"{fault} {listing(each)}" for fault, each in faults.items() if each)
        raise UsageError(
            f"Nothing was loaded: {found}. Check `target` and how the model was built, or pass "
            "strict=False."
        )
    return missing, unexpected


def _check_ties(parameters: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
    """Refuse two tensors that differ, where the model has one parameter for both."""
    firsts: dict[int, Tensor] = {}
    for tensor in (each for each in tensors if each.name in parameters):
        first = firsts.setdefault(id(parameters[tensor.name]), tensor)
        if not are_equal(first.array, tensor.array):
            raise UsageError(
                f"Nothing was loaded: the model ties {tensor.name!r} to {first.name!r}, and in the "
                "source they differ. Build it untied, as with tie_word_embeddings=False."
            )


def _fitted(tensor: Tensor, parameter: Any) -> Tensor:
    """Cut out what this process holds of the tensor, in the parameter's dtype."""
    box, local = shards.local_box(tensor.name, parameter), shards.local_shard(parameter)
    steps = zip(local.shape, local.stride(), strict=True)
    if any(size > 1 and not stride for size, stride in steps):
        raise UsageError(
            f"Nothing was loaded: the model's {tensor.name!r} has no memory for each element, as "
            "it is expanded. Clone it first."
        )
    if tensor.shape != tuple(parameter.shape):
        raise UsageError(
            f"Nothing was loaded: {tensor.name!r} is {list(tensor.shape)} from the source, and "
            f"{list(parameter.shape)} in the model. Check how the model was built, or use "
            "`image_size`, `frames` or `drop`."
        )
    dtype = BY_NAME.get(str(parameter.dtype).removeprefix("torch."))
    if dtype is not tensor.dtype and not (dtype in CASTABLE and tensor.dtype in CASTABLE):
        raise UsageError(
            f"Nothing was loaded: {tensor.name!r} is {tensor.dtype} from the source, and "
            f"{parameter.dtype} in the model. Only floats are cast, so make the two agree."
        )
    tensor = replace(tensor, array=tensor.array.crop(box))
    return tensor if dtype is tensor.dtype else next(stages.cast([tensor], dtype))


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

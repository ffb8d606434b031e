"""Choose the target's table for a model, and settle what is left out and what is made up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from streamvit.dialects import advice
from streamvit.dialects.catalogue import Catalogue, Dialect
from streamvit.dialects.model import Facts, Model
from streamvit.dialects.rules import Table
from streamvit.dtypes import CASTABLE, DType
from streamvit.errors import Error, listing
from streamvit.lazy import computed
from streamvit.tensor import Tensor

_MOST_COUNTED = 50


@dataclass(frozen=True)
class Fit:
    table: Table
    model: Model  # As the table will write it.
    dropped: Sequence[tuple[Tensor, str]]
    objections: Sequence[str]  # One for each fault, so that the fewest mark the closest table.


def fit_target(
    model: Model, source: Table, dialect: Dialect, settings: Facts, catalogue: Catalogue
) -> Fit:
    """The table that loses the least. `settings` hold for every part of the model."""
    model = model.knowing(
        {scope + name: value for scope in model.kind.scopes for name, value in settings.items()}
    )
    fits = [
        _fit(model, prefix, table, catalogue)
        for table in dialect.tables
        for prefix, kind in [("", model.kind.name), *model.kind.parts.items()]
        if table.is_target and table.kind.name == kind and prefix not in model.absent
    ]
    if not fits:
        raise Error(
            f"The source is a {source}, and the {dialect.name} dialect has no {model.kind}. "
            f"The targets that have one are: {_able(model, catalogue)}."
        )

    def cost(fit: Fit) -> tuple[int, ...]:
        generated = sum(not tensor.origins for tensor in fit.model.tensors.values())
        return len(fit.objections), len(fit.dropped), generated, len(fit.model.absent)

    best = min(fits, key=cost)
    if best.objections:
        raise Error(best.objections[0])
    return best


def _able(model: Model, catalogue: Catalogue) -> str:
    return ", ".join(
        name
        for name, dialect in catalogue.items()
        if any(table.is_target and table.kind is model.kind for table in dialect.tables)
    )


def _fit(whole: Model, prefix: str, table: Table, catalogue: Catalogue) -> Fit:
    """`prefix` is that of the part for which the table is."""
    dropped, objections = [], []
    rest = [tensor for name, tensor in whole.tensors.items() if not name.startswith(prefix)]
    if all(whole.kind.locate(tensor.name)[0].spare for tensor in rest):
        dropped += [
            (tensor, f"{table.dialect} takes the {prefix[:-1]} part alone") for tensor in rest
        ]
    else:
        parts = " and ".join(dict.fromkeys(tensor.name.partition(".")[0] for tensor in rest))
        objections += _MOST_COUNTED * [
            f"{table.dialect} has no place for the {parts} parts of this {whole.kind}. The targets "
            f"that have are: {_able(whole, catalogue)}. Or take the {prefix[:-1]} part with --only."
        ]
    model = whole.part(prefix) if prefix else whole

    tower = model.kind.tower
    if f"{tower}global_pool" in model.facts:
        norms = [name for name in model.tensors if name.startswith(f"{tower}norm.")]
        dropped += [(model.tensors[name], "--global-pool has no use for it") for name in norms]
        model = model.without(*norms)
        if not any(rule.slots[0].name == f"{tower}pool_norm.weight" for rule in table.rules):
            objections.append(
                f"{table.dialect} has no norm after the mean of the patches for a {model.kind}. "
                "Leave --global-pool out, or choose another target."
            )
    model = model.holding(*_defaults(model, table))

    homeless = dict(_homeless(model, table))
    dropped += [(model.tensors[name], reason) for name, reason in homeless.items()]
    needed: dict[str, Tensor] = {}  # The first tensor of each slot.
    for name in homeless:
        if not (slot := model.kind.locate(name)[0]).spare:
            needed.setdefault(slot.name, model.tensors[name])
    objections += [
        f"{table.dialect} has no place for {tensor.origin!r}, and without it the model would "
        "compute something else. Choose another target."
        for tensor in needed.values()
    ]
    model = model.without(*homeless)
    missing = list(islice(table.missing(model), _MOST_COUNTED))
    objections += len(missing) * [
        f"{table.dialect} needs {listing(missing)}, which this model lacks. Choose another target."
    ]
    return Fit(table, model, dropped, [*objections, *advice.refusals(model, table)])


def _homeless(model: Model, table: Table) -> Iterator[tuple[str, str]]:
    """The tensors that the table does not write, with the reason."""
    writers = table.writers(model)
    # The settings under which a rule that is idle now would write.
    switches = {
        slot.name: term.removeprefix(table.kind.tower or "")
        for rule in table.rules
        for term in rule.condition.when
        for slot in rule.slots
        if "=" in term
    }
    for name in model.tensors:
        slot, _ = model.kind.locate(name)
        lost = [each for each in slot.follows if each in model.tensors and each not in writers]
        if slot.name in switches and slot.name not in writers:
            yield name, f"{table.dialect} takes it only with --set {switches[slot.name]}"
        elif slot.name not in writers:
            yield name, f"{table.dialect} has no place for it"
        elif lost:
            yield name, f"it needs {model.tensors[lost[0]].origin}, which is left out"


def _defaults(model: Model, table: Table) -> Iterator[Tensor]:
    dtype = weight_dtype(model)
    for rule in table.rules:
        if not (
            rule.default and rule.condition.holds(model) and rule.default.condition.holds(model)
        ):
            continue
        for index in rule.indices(model):
            for name, slot in zip(rule.canonical_names(index), rule.slots, strict=True):
                shape = tuple(model.facts.get(size, 0) for size in slot.sizes)
                if name not in model.tensors and all(
                    type(size) is int and size > 0 for size in shape
                ):
                    array = computed.filled(rule.default.value, dtype, shape)
                    reason = f"all {rule.default.value:g}, as a new model has it"
                    yield Tensor(name, array, (), generated=reason)


def weight_dtype(model: Model) -> DType:
    floats = (tensor for tensor in model.tensors.values() if tensor.dtype in CASTABLE)
    largest = max(floats, key=lambda tensor: tensor.nbytes // tensor.dtype.size, default=None)
    return largest.dtype if largest else DType.FLOAT32

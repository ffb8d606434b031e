"""From a source's tensors to a canonical model, checked for completeness and shape."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streamvit import stages
from streamvit.dialects import configs, padding, positions
from streamvit.dialects.geometry import Geometry
from streamvit.dialects.model import Model
from streamvit.dialects.recognition import Recognition, nearest_rule, recognise
from streamvit.dialects.rules import Aside, Constant, Rule, Table
from streamvit.errors import Error, listing
from streamvit.tensor import Tensor

_MOST_STACKED_BLOCKS = 4096


@dataclass(frozen=True)
class Hints:
    """What is known beyond the tensors."""

    config: Mapping[str, Any]
    heads: Mapping[str, int]  # By part, where "" is the main one.
    grid: tuple[int, int] | None
    allow_unmapped: bool
    allow_absent_parts: bool


@dataclass(frozen=True)
class Reading:
    recognition: Recognition
    table: Table
    model: Model
    dropped: Sequence[tuple[Tensor, str]]
    kept: Sequence[Tensor]  # A rule has them written under their own names.
    unmapped: Sequence[Tensor]


def read_model(tensors: Sequence[Tensor], tables: Sequence[Table], hints: Hints) -> Reading:
    """Where names fit several tables, shapes decide."""
    recognition = recognise([tensor.name for tensor in tensors], tables)
    readings, refusals = [], []
    for table in recognition.tables:
        try:
            readings.append(_read(tensors, recognition, table, hints))
        except Error as error:
            refusals.append(error)
    if not readings:
        raise refusals[0]
    first = readings[0]
    for other in readings:
        if (
            other.table.dialect != first.table.dialect
            and other.model.tensors != first.model.tensors
        ):
            raise Error(
                f"These names fit both {first.table.dialect} and {other.table.dialect}, which "
                "read them differently. Say which it is with --source."
            )
    return first


def _read(
    tensors: Sequence[Tensor], recognition: Recognition, table: Table, hints: Hints
) -> Reading:
    geometry = Geometry(table)
    for part, heads in hints.heads.items():
        geometry.learn(f"{_scope_of(part, table)}heads", heads, "--heads")

    canonical: list[Tensor] = []
    dropped, kept, unmapped = [], [], []
    for tensor in tensors:
        match table.by_name.find(recognition.unwrap(tensor.name)):
            case (Rule() as rule, index):
                for block, number in _blocks(tensor, rule, index):
                    canonical += _to_canonical(block, rule, number, geometry)
            case (Constant(), _):
                dropped.append((tensor, "a constant that is made for each target"))
            case (Aside(action="drop", reason=reason), _):
                dropped.append((tensor, reason))
            case (Aside(action="keep"), _):
                kept.append(tensor)
            case (Aside(action="refuse", reason=reason), _):
                raise Error(
                    f"{tensor.name!r} belongs to {reason}, which no target can hold. "
                    "Leave --target out to convert the checkpoint with its names unchanged."
                )
            case _:
                unmapped.append(tensor)
    if unmapped and not hints.allow_unmapped:
        raise _unmapped_error(table, unmapped, recognition)

    for fact, value in configs.stated(table, hints.config):
        geometry.learn(fact, value, "config.json")
    by_name = {tensor.name: tensor for tensor in stages.distinct(canonical)}
    absent = tuple(
        prefix
        for prefix in (table.kind.parts if hints.allow_absent_parts and table.kind.tower else ())
        if not any(name.startswith(prefix) for name in by_name)
    )
    model = Model(table.kind, by_name, geometry.conclude(by_name), absent)
    model = model.holding(*_ties(model, may_assume=not hints.allow_absent_parts))
    if missing := listing(table.missing(model)):
        raise Error(
            f"This {table} is incomplete: it lacks {missing}. Convert a checkpoint that has "
            "every part, name the parts that it has with --only, or leave --target out."
        )
    model = positions.survey(model, table.positions, hints.grid)
    return Reading(recognition, table, model, dropped, kept, unmapped)


def _scope_of(part: str, table: Table) -> str:
    kind = table.kind
    if not part:
        return kind.stack if kind.tower is None else kind.tower
    if f"{part}." in kind.parts:
        return f"{part}."
    if part == "vision" and kind.tower == "":
        return ""
    parts = ", ".join(prefix.removesuffix(".") for prefix in kind.parts) or "none"
    raise Error(f"--heads names the part {part!r}, and a {kind} has these: {parts}.")


def _blocks(tensor: Tensor, rule: Rule, index: int | None) -> Sequence[tuple[Tensor, int | None]]:
    if not rule.is_stacked:
        return [(tensor, index)]
    if not (tensor.shape and 0 < tensor.shape[0] <= _MOST_STACKED_BLOCKS):
        raise Error(
            f"{tensor.name!r} has the shape {list(tensor.shape)}, where a stack of up to "
            f"{_MOST_STACKED_BLOCKS} blocks is expected. Check that it belongs to this model."
        )
    return [(tensor[number], number) for number in range(tensor.shape[0])]


def _to_canonical(
    tensor: Tensor, rule: Rule, index: int | None, geometry: Geometry
) -> Iterator[Tensor]:
    if rule.layout:
        layout = rule.layout.reverse()
        for factor, size in layout.merged_sizes(tensor).items():
            geometry.learn(rule.scope + factor, size, f"the shape of {tensor.name!r}")
        tensor = layout.apply(tensor, {})
    if rule.padding:
        tensor = padding.strip(tensor, rule.padding)
    parts = stages.split(tensor, rule.canonical_names(index))
    for part, slot in zip(parts, rule.slots, strict=True):
        geometry.measure(part, slot, index)
        yield part


def _ties(model: Model, *, may_assume: bool) -> Iterator[Tensor]:
    """Copies for the names that a source leaves out because they share another's values."""
    for slot in model.kind.slots.values():
        if slot.shares is None:
            continue
        tied = model.facts.get(f"{slot.scope}tied")
        # transformers saves the embedding alone, and its config may omit a tie that is on.
        # safetensors' save_model keeps whichever name sorts first.
        for name, twin, allowed in [
            (slot.name, slot.shares, tied or (tied is None and may_assume)),
            (slot.shares, slot.name, tied),
        ]:
            if allowed and name not in model.tensors and twin in model.tensors:
                how = (
                    "tied" if tied else "taken to be tied: the source lacks it, and no config says"
                )
                reason = f"a copy of {model.tensors[twin].origin}, to which it is {how}"
                yield replace(model.tensors[twin], name=name, generated=reason)


def _unmapped_error(table: Table, unmapped: Sequence[Tensor], recognition: Recognition) -> Error:
    first = recognition.unwrap(unmapped[0].name)
    match table.by_name.find(first):
        case (Aside(reason=reason), _):
            hint = f"{unmapped[0].name!r} is {reason}."
        case _ if not first:
            hint = f"The model is under {recognition.prefix!r}."
        case _:
            hint = f"The nearest rule is {nearest_rule(table, first)!r}."
    return Error(
        f"No rule for {table} knows {listing(tensor.name for tensor in unmapped)}. {hint} "
        "Use --unmapped keep to write such tensors under their own names, --unmapped drop "
        "to leave them out, or --recipe to give them rules."
    )

"""From a source's tensors to a canonical model, checked for completeness and shape."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streamvit import stages
from streamvit.dialects.canonical import Facts
from streamvit.dialects.geometry import Geometry
from streamvit.dialects.recognition import nearest_rule, recognise
from streamvit.dialects.rules import Aside, Rule, Table
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Model:
    table: Table
    tensors: Mapping[str, Tensor]  # By canonical name, in the source's order.
    unmapped: Sequence[Tensor]
    facts: Facts


def read_model(
    tensors: Sequence[Tensor],
    config: Mapping[str, Any],
    ledger: Ledger,
    *,
    heads: int | None,
    allow_unmapped: bool,
) -> Model:
    table = recognise([tensor.name for tensor in tensors])
    geometry = Geometry(table)
    if heads is not None:
        geometry.learn("heads", heads, "--heads")

    canonical: list[Tensor] = []
    unmapped: list[Tensor] = []
    for tensor in tensors:
        match table.by_name.find(tensor.name):
            case (Rule() as rule, index):
                canonical += _to_canonical(tensor, rule, index, geometry)
            case (Aside(action="drop", reason=reason), _):
                ledger.drop(tensor, reason)
            case (Aside(action="refuse", reason=reason), _):
                raise Error(
                    f"{tensor.name!r} belongs to {reason}, which no target can hold. "
                    "Leave --target out to convert the checkpoint with its names unchanged."
                )
            case _:
                unmapped.append(tensor)
    if unmapped and not allow_unmapped:
        raise _unmapped_error(table, unmapped)

    geometry.consult(config)
    by_name = {tensor.name: tensor for tensor in stages.distinct(canonical)}
    by_name |= _ties(table, by_name, geometry.facts)
    if missing := listing(table.missing(by_name, geometry.facts)):
        raise Error(
            f"This {table} is incomplete: it lacks {missing}. Convert a checkpoint that has "
            "every part, or leave --target out to convert this one with its names unchanged."
        )
    return Model(table, by_name, unmapped, geometry.facts)


def _to_canonical(
    tensor: Tensor, rule: Rule, index: int | None, geometry: Geometry
) -> Iterator[Tensor]:
    if rule.layout:
        layout = rule.layout.reverse()
        for factor, size in layout.merged_sizes(tensor).items():
            geometry.learn(rule.scope + factor, size, f"the shape of {tensor.name!r}")
        tensor = layout.apply(tensor, {})
    parts = stages.split(tensor, rule.canonical_names(index))
    for part, slot in zip(parts, rule.slots, strict=True):
        geometry.measure(part, slot, index)
        yield part


def _ties(table: Table, tensors: Mapping[str, Tensor], facts: Facts) -> dict[str, Tensor]:
    """Copies for the names that a source leaves out because they share another's values."""
    copies = {}
    for slot in (slot for rule in table.rules for slot in rule.slots):
        if slot.shares is None:
            continue
        tied = facts.get(f"{slot.scope}tied")
        # transformers saves the embedding alone, and its config may omit a tie that is on.
        # safetensors' save_model keeps whichever name sorts first.
        for name, twin, allowed in [
            (slot.name, slot.shares, tied != 0),
            (slot.shares, slot.name, tied),
        ]:
            if allowed and name not in tensors and twin in tensors:
                how = (
                    "tied" if tied else "taken to be tied: the source lacks it, and no config says"
                )
                reason = f"a copy of {tensors[twin].origins[0]}, to which it is {how}"
                copies[name] = replace(tensors[twin], name=name, generated=reason)
    return copies


def _unmapped_error(table: Table, unmapped: Sequence[Tensor]) -> Error:
    first = unmapped[0].name
    match table.by_name.find(first):
        case (Aside(reason=reason), _):
            hint = f"{first!r} is {reason}."
        case _:
            hint = f"The nearest rule is {nearest_rule(table, first)!r}."
    return Error(
        f"No rule for {table} knows {listing(tensor.name for tensor in unmapped)}. {hint} "
        "Use --unmapped keep to write such tensors under their own names, or --unmapped drop "
        "to leave them out."
    )

"""What a checkpoint's headers say of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.documents import documents_of
from streamvit.checkpoint.source import open_source
from streamvit.dialects.catalogue import Catalogue, tables_of
from streamvit.dialects.configs import Documents, model_types
from streamvit.dialects.detect import Hints, find_model
from streamvit.dialects.misfit import Misfit
from streamvit.dialects.table import Table
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.models.model import Model, within
from streamvit.options import Options
from streamvit.options.values import parse_location
from streamvit.quantization import recognition
from streamvit.quantization.floats import by_value
from streamvit.tensor.boxes import Shape


@dataclass(frozen=True, slots=True)
class Listed:
    name: str
    dtype: str
    shape: Shape


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The result of `inspect`. docs/checking.md explains the fields."""

    source: str
    format: str
    dialect: str | None
    model: str | None
    model_type: str | None
    architecture: Mapping[str, Mapping[str, Any]]
    quantisation: str | None
    parameters: int
    bytes: int
    dtypes: Mapping[str, int]
    tensors: Sequence[Listed]
    left_out: Mapping[str, str]
    notes: Sequence[str]


def inspect(path: str, options: Options) -> Inspection:
    ledger = Ledger()
    source = open_source(parse_location("source", path), options.key, ledger)
    try:
        documents = documents_of(source, ledger)
        kind = model_types.type_of(documents.config)
    except Error as error:
        ledger.note(str(error))
        documents, kind = Documents(), None
    floats = by_value(source)
    listed = [
        Listed(each.name, stored.blocks.name if stored.blocks else each.dtype, each.shape)
        for stored, each in zip(source.tensors, floats.tensors, strict=True)
    ]
    table, model = _identify(floats, documents, options.catalogue, ledger)
    # Another model's names may look like those of one that streamvit knows.
    is_foreign = kind and model_types.is_foreign(documents.translated())
    return Inspection(
        source=source.name,
        format=source.format,
        dialect=table.dialect if table else None,
        model=kind if is_foreign else table.family.name if table else None,
        model_type=kind,
        architecture=_architecture(model) if model else {},
        quantisation=recognition.summary_of(source.tensors),
        parameters=sum(prod(tensor.shape) for tensor in listed),
        bytes=sum(tensor.nbytes for tensor in source.tensors),
        dtypes=dict(Counter(str(tensor.dtype) for tensor in listed).most_common()),
        tensors=listed,
        left_out=ledger.left_out,
        notes=ledger.notes,
    )


def _identify(
    source: Checkpoint, documents: Documents, catalogue: Catalogue, ledger: Ledger
) -> tuple[Table | None, Model | None]:
    """Find the table and the model. What would stop a conversion is only a note here."""
    tables = tables_of(catalogue, source.tensors)
    found = find_model(source.tensors, tables, Hints(documents, keep_padding=True))
    if isinstance(found, Misfit):
        if found.table:
            ledger.note(str(found.refusal))
        return found.table, None
    if found.unmapped:
        ledger.note(f"No rule knows {listing(tensor.name for tensor in found.unmapped)}.")
    return found.table, found.model


def _architecture(model: Model) -> dict[str, dict[str, Any]]:
    """Give the sizes of each part that has blocks."""
    parts = {}
    for scope in model.family.scopes:
        facts = within(scope, model.facts)
        if "depth" in facts:
            patch = [facts[side] for side in ("patch_height", "patch_width") if side in facts]
            parts[scope.removesuffix(".") or model.family.name] = {
                "depth": facts["depth"],
                "width": facts.get("width"),
                "heads": facts.get("heads"),
                "patch": patch or None,
                "grid": facts.get("grid"),
            }
    return parts

"""What a checkpoint's headers say of it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from streamvit.dialects.catalogue import Catalogue, tables_of
from streamvit.dialects.model import Model, within
from streamvit.dialects.reading import Hints, read_model
from streamvit.dialects.recognition import recognise
from streamvit.dialects.rules import Table
from streamvit.errors import Error, listing
from streamvit.formats.sources import Source, open_source
from streamvit.lazy.boxes import Shape
from streamvit.pipeline import quantisation
from streamvit.remote.paths import Location


@dataclass(frozen=True)
class Header:
    name: str
    dtype: str
    shape: Shape


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """`--json` prints these fields, and docs/checking.md explains them."""

    source: str
    format: str
    dialect: str | None
    model: str | None
    architecture: Mapping[str, Mapping[str, Any]]
    quantisation: str | None
    parameters: int
    bytes: int
    dtypes: Mapping[str, int]
    tensors: Sequence[Header]
    left_out: Mapping[str, str]
    notes: Sequence[str]


def inspect(path: Location, key: str | None, catalogue: Catalogue) -> Inspection:
    source = open_source(path, key)
    table, model, notes = _identify(source, catalogue)
    return Inspection(
        source=str(path),
        format=source.format.name,
        dialect=table.dialect if table else None,
        model=table.kind.name if table else None,
        architecture=_architecture(model) if model else {},
        quantisation=quantisation.describe(source.tensors),
        parameters=sum(prod(tensor.shape) for tensor in source.tensors),
        bytes=sum(tensor.nbytes for tensor in source.tensors),
        dtypes=dict(Counter(str(tensor.dtype) for tensor in source.tensors).most_common()),
        tensors=[Header(tensor.name, tensor.dtype, tensor.shape) for tensor in source.tensors],
        left_out=source.left_out,
        notes=[*source.notes, *notes],
    )


def _identify(source: Source, catalogue: Catalogue) -> tuple[Table | None, Model | None, list[str]]:
    """What would stop a conversion is only a note here."""
    tables = tables_of(catalogue)
    try:
        hints = Hints(source.read_config(), {}, None, allow_unmapped=True, allow_absent_parts=False)
        reading = read_model(source.tensors, tables, hints)
    except Error as error:
        try:
            likeliest = recognise([tensor.name for tensor in source.tensors], tables).tables[0]
        except Error:
            return None, None, []
        return likeliest, None, [str(error)]
    unknown = listing(tensor.name for tensor in reading.unmapped)
    return reading.table, reading.model, [f"No rule knows {unknown}."] if unknown else []


def _architecture(model: Model) -> dict[str, dict[str, Any]]:
    """Each part that has blocks."""
    parts = {}
    for scope in model.kind.scopes:
        facts = within(scope, model.facts)
        if "depth" in facts:
            patch = [facts[side] for side in ("patch_height", "patch_width") if side in facts]
            parts[scope.removesuffix(".") or model.kind.name] = {
                "depth": facts["depth"],
                "width": facts.get("width"),
                "heads": facts.get("heads"),
                "patch": patch or None,
                "grid": facts.get("grid"),
            }
    return parts

"""Merge LoRA adapters into a source, which keeps its names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from streamvit.checkpoint.adapters import Adapter, Change
from streamvit.checkpoint.source import Source
from streamvit.dialects.catalogue import Catalogue, tables_of
from streamvit.dialects.configs.template import overlaid
from streamvit.dialects.names import Names
from streamvit.dialects.table import Table
from streamvit.errors import listing
from streamvit.jobs import ties
from streamvit.jobs.lora import embeddings, layers, places
from streamvit.jobs.lora.side_files import with_files_of
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType, commonest_float


def merge(
    source: Source,
    adapters: Iterable[Adapter],
    catalogue: Catalogue,
    dtype: DType | None,
    ledger: Ledger,
) -> Source:
    """Each changed tensor is rounded once, to `dtype` or else to its own."""
    adapted: dict[str, Adapter] = {}
    tables = tables_of(catalogue, source.tensors)
    for adapter in adapters:
        source = ties.settle(source, tables, ledger, drop=False)
        source = _with_adapter(source, adapter, adapted, tables, dtype, ledger)
    return source


def _with_adapter(
    source: Source,
    adapter: Adapter,
    adapted: dict[str, Adapter],
    tables: Sequence[Table],
    dtype: DType | None,
    ledger: Ledger,
) -> Source:
    """It enters in `adapted` each tensor that it changes."""
    names = Names.of(source.tensors, tables, source.side_files.config)
    source, changes = embeddings.untie(source, places.place(adapter, names), adapter, names, ledger)
    before = {tensor.name: tensor for tensor in source.tensors}
    places.check_fit(adapter, changes, before, ledger)

    are_transposed = layers.stores_transposed(adapter, changes, before)
    after = dict(before)
    for name, change in changes.items():
        base = before.get(name) or _new(name, change, source)
        own = (
            _on_top_of(adapted[name], base, change, adapter, ledger) if name in adapted else change
        )
        after[name] = layers.changed(base, own, adapter, are_transposed, dtype)
        adapted[name] = adapter
        ledger.merge((part for part in change.parts.values() if part.origins != base.origins), base)

    side = source.side_files
    if fields := embeddings.new_sizes(before, after, side.config, adapter, ledger):
        side = side.edited(partial(overlaid, fields=fields))
    if trained_on := adapter.config.get("base_model_name_or_path"):
        ledger.note(f"The base of {adapter} was {trained_on!r:.200}. Only shapes are checked.")
    if added := listing(name for name in after if name not in before):
        ledger.warn(
            f"The base lacks {added}, which {adapter} brings. Load the output with the class that "
            "the adapter was trained in, as config.json still names the base's."
        )
    local = [file for file in adapter.source.files if isinstance(file, Path)]
    return replace(
        source,
        tensors=list(after.values()),
        parts=[*source.parts, *local],
        side_files=with_files_of(adapter, source, side, ledger),
    )


def _on_top_of(
    earlier: Adapter, base: Tensor, change: Change, adapter: Adapter, ledger: Ledger
) -> Change:
    """Beside the factors for a table, peft saves the table, which would undo the earlier merge."""
    parts = dict(change.parts)
    if parts.keys() & {"A", "table A"} and "base" in parts and parts["base"].shape == base.shape:
        del parts["base"]
    if parts.keys() & {"base", "saved"}:
        ledger.warn(f"{base.name!r} is whole in {adapter}, so what {earlier} did to it is lost.")
    return replace(change, parts=parts)


def _new(name: str, change: Change, source: Source) -> Tensor:
    """A module that the base lacks, such as a classifier, in the dtype of the rest."""
    usual = commonest_float(tensor.dtype for tensor in source.tensors)
    return layers.in_dtype(replace(change.parts["saved"], name=name), usual)

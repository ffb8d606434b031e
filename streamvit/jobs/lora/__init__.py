"""Merge LoRA adapters into a source, which keeps its names."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from streamvit.checkpoint import side_files
from streamvit.checkpoint.adapters import Adapter, Change
from streamvit.checkpoint.side_files import SideFiles
from streamvit.checkpoint.source import Source
from streamvit.dialects.catalogue import Catalogue
from streamvit.dialects.configs.template import overlaid
from streamvit.errors import listing
from streamvit.jobs.lora import layers, places, tables
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import DType, commonest_float

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"}
_TAKEN_ROLES = ("tokenizer", "generation", "images", "whole")


def merge(
    source: Source,
    adapters: Iterable[Adapter],
    catalogue: Catalogue,
    dtype: DType | None,
    ledger: Ledger,
) -> Source:
    """Each changed tensor is rounded once, to `dtype` or else to its own."""
    adapted: dict[str, Adapter] = {}
    for adapter in adapters:
        source = _with_adapter(source, adapter, adapted, catalogue, dtype, ledger)
    return source


def _with_adapter(
    source: Source,
    adapter: Adapter,
    adapted: dict[str, Adapter],
    catalogue: Catalogue,
    dtype: DType | None,
    ledger: Ledger,
) -> Source:
    """It enters in `adapted` each tensor that it changes."""
    names = places.Names.of(source, catalogue)
    source, changes = tables.untie(source, places.place(adapter, names), adapter, names, ledger)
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
    if fields := tables.new_sizes(before, after, side.config, adapter, ledger):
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
        side_files=_with_files_of(adapter, source, side, ledger),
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


def _with_files_of(adapter: Adapter, source: Source, side: SideFiles, ledger: Ledger) -> SideFiles:
    """A trainer saves the tokenizer with the adapter, and that one may have more tokens."""
    entries = adapter.source.side_files.entries
    taken = {
        name: each for name, each in entries.items() if side_files.role_of(name) in _TAKEN_ROLES
    }
    read = [*source.files, *adapter.source.files]
    for name, path in entries.items():
        if name not in taken and path not in read:
            ledger.side_files.setdefault(f"{name} in {adapter.source.name}", "no loader needs it")
    if not _VOCABULARIES.isdisjoint(taken):
        older = [
            name for name in side.entries.keys() - taken if side_files.role_of(name) == "tokenizer"
        ]
        side = side.without(older, f"{adapter} has a tokenizer of its own")
    if taken:
        ledger.note(f"Took {listing(taken, most=12)} from {adapter}.")
    kept = {name: each for name, each in side.taken.items() if name not in side.outdated}
    return replace(side, taken=kept | taken)

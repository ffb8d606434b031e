"""Merge LoRA adapters into a source, which keeps its names and its dialect."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.adapters import open_adapter
from streamvit.checkpoint.adapters.changes import WHOLE, Adapter, Change
from streamvit.dialects.configs import Config, model_types
from streamvit.dialects.configs.template import overlaid
from streamvit.errors import Error, UsageError
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.steps import ties
from streamvit.steps.hints import recognise, tables_for
from streamvit.steps.lora import classes, doubts, embeddings, layers, places
from streamvit.steps.lora.base import Base, Tensors, base_for
from streamvit.steps.lora.pieces import Pieces
from streamvit.steps.lora.side_files import with_files_of
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import CASTABLE, DType, commonest_float

Adapted = dict[str, Adapter]  # The last that has changed each tensor.


def merge_lora(source: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Merge the adapters of --lora in their order, rounding each changed tensor only once."""
    if not options.lora:
        doubts.check_none_is_beside(source, ledger)
        return source
    adapted: Adapted = {}
    tables, stated = tables_for(source, options), source.side_files
    for path, strength in zip(options.lora, _strengths(options), strict=True):
        adapter = open_adapter(path, strength, ledger)
        source = replace(source, recognised=recognise(source, tables))
        source = ties.settle(source, tables, ledger, drop=False)
        base = base_for(adapter, source, stated, options, ledger)
        doubts.check_not_merged(adapter, source, ledger)
        source = _with_adapter(source, base, adapted, options.output_dtype, ledger)
        doubts.check_values(adapter, ledger)
    return source


def _strengths(options: Options) -> Sequence[float]:
    given = options.lora_scale or [1.0]
    if len(given) not in (1, len(options.lora)):
        raise UsageError("Give --lora-scale once for all adapters, or once for each --lora.")
    return given if len(given) > 1 else [*given] * len(options.lora)


def _with_adapter(
    source: Checkpoint, base: Base, adapted: Adapted, dtype: DType | None, ledger: Ledger
) -> Checkpoint:
    """Merge the base's adapter, and enter in `adapted` each tensor that it changes."""
    adapter = base.adapter
    _check_names_are_enough(base, source.side_files.config)
    pieces = Pieces({tensor.name: tensor for tensor in source.tensors}, base, dtype)
    changes, spreads = places.place(base, pieces)
    source, changes = embeddings.untie(source, base, changes, ledger)
    before = {tensor.name: tensor for tensor in source.tensors}
    places.check_fit(adapter, changes, before)
    with_factors: list[str] = []

    def entered(change: Change, hosts: Sequence[Tensor], *, is_resized: bool = False) -> Change:
        if any(host.dtype not in CASTABLE for host in hosts):
            places.check_not_quantized(adapter, before)
        ledger.merge(change.by_role.values(), hosts[0])
        with_factors.extend(host.name for host in hosts if change.has_factors)
        if earlier := next((adapted[each.name] for each in hosts if each.name in adapted), None):
            return _on_top_of(earlier, change, is_resized, adapter, ledger)
        return change

    for change, spread in spreads:
        hosts = [before[name] for name in pieces.hosts_of(change, spread)]
        pieces.apply(entered(change, hosts), spread)
    changed = pieces.changed()
    are_transposed = layers.stores_transposed(adapter, changes, before)
    for name, change in changes.items():
        host = changed.get(name) or before.get(name) or _new(name, change, source, ledger)
        is_resized = bool(change.whole and change.whole.shape != host.shape)
        own = entered(change, [host], is_resized=is_resized)
        changed[name] = layers.changed(host, own, adapter, are_transposed, dtype)
    adapted |= dict.fromkeys(changed, adapter)
    doubts.check_depth(adapter, with_factors, before, source.side_files.config, ledger)
    return _with_config(source, before | changed, adapter, ledger)


def _with_config(
    source: Checkpoint, after: Tensors, adapter: Adapter, ledger: Ledger
) -> Checkpoint:
    """Give the source its merged tensors, and the config and side files that go with them."""
    before, side = {tensor.name: tensor for tensor in source.tensors}, source.side_files
    if fields := embeddings.new_sizes(before, after, side.config, adapter, ledger):
        side = side.edited(partial(overlaid, fields=fields))
    if trained_on := adapter.training.base:
        ledger.note(f"The base of {adapter} was {trained_on!r:.200}. Only shapes are checked.")
    local = [file for file in adapter.source.files if isinstance(file, Path)]
    source = replace(source, tensors=[*after.values()], local_files=[*source.local_files, *local])
    source = replace(source, side_files=with_files_of(adapter, source, side, ledger))
    added = [name for name in after if name not in before]
    return classes.with_class_for(added, source, adapter, ledger)


def _check_names_are_enough(base: Base, config: Config) -> None:
    """Refuse whole tensors of an unknown model, if their library may alter them as it loads."""
    adapter, training = base.adapter, base.adapter.training
    is_whole = training.merger_of_whole_layers and not adapter.changes[0].has_factors
    is_foreign = any(map(model_types.is_foreign, model_types.nodes_of(config).values()))
    is_known = not is_foreign and base.spelling and base.spelling.dialect == training.dialect
    if is_whole and not is_known:
        raise Error(
            f"In {adapter}, whole layers were trained, and streamvit does not know how its library "
            f"stores those of this model. Merge this one with {training.merger_of_whole_layers}."
        )


def _on_top_of(
    earlier: Adapter, change: Change, is_resized: bool, adapter: Adapter, ledger: Ledger
) -> Change:
    """Fit a change to an earlier one, which the table that peft saves with it would undo."""
    by_role = dict(change.by_role)
    if change.has_factors and not is_resized:
        by_role.pop("base", None)
    if not by_role.keys().isdisjoint(WHOLE):
        ledger.doubt(
            "lost-change",
            f"What {earlier} did to some layers is lost, since {adapter} has whole copies of them. "
            "To add the one to those copies, name it after the other.",
        )
    return replace(change, by_role=by_role)


def _new(name: str, change: Change, source: Checkpoint, ledger: Ledger) -> Tensor:
    """Make a module that the base lacks, such as a classifier, in the dtype of the rest."""
    usual = commonest_float(tensor.dtype for tensor in source.tensors)
    return ledger.make(layers.in_dtype(replace(change.by_role["saved"], name=name), usual))

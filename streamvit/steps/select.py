"""Choose and rename the source's tensors, before anything is recognised."""

from dataclasses import replace

from streamvit.checkpoint import Checkpoint, names, weights
from streamvit.checkpoint.documents import documents_of
from streamvit.dialects import parts
from streamvit.dialects.detect import naming_the_model
from streamvit.dialects.recognise import recognise_names, unknown_model_error
from streamvit.dialects.rewrite import rewrite
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.steps import ties
from streamvit.steps.hints import tables_for, way_out
from streamvit.tensor import stages


def select(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Apply --only, --drop, --rename, a recipe's rewrites and --part, in that order."""
    if (options.only or options.drop) and (options.target or options.lora):
        # A head of its own must not pass for a tied one once it is left out.
        checkpoint = ties.settle(checkpoint, tables_for(checkpoint, options), ledger, drop=False)
    chosen = names.only_and_drop(checkpoint.tensors, options.only, options.drop, ledger)
    renamed = names.rename(chosen, options.rename)
    if options.rewrites:
        renamed = stages.distinct(rewrite(list(renamed), options.rewrites, options.dtype, ledger))
    if (options.target or options.part) and options.unmapped != "keep":
        renamed = weights.without_training_state(renamed, ledger)
    checkpoint = replace(checkpoint, tensors=list(renamed))
    return _part_of(checkpoint, options.part, options, ledger) if options.part else checkpoint


def _part_of(checkpoint: Checkpoint, part: str, options: Options, ledger: Ledger) -> Checkpoint:
    """Take one part of a composition. Without a --target, it stays in its dialect if it can."""
    tensors, earlier, side = checkpoint.tensors, checkpoint.recognised, checkpoint.side_files
    tables, remedy = tables_for(checkpoint, options), way_out(checkpoint, options)
    telling, is_edited = parts.telling(tensors, part), bool(options.only or options.drop)
    try:
        found = recognise_names(telling, tables, side.translated, earlier, is_edited=is_edited)
        if found.table is None:
            raise unknown_model_error(found, tables, remedy)
        chosen = list(parts.take_part(tensors, found.table, found.prefix, part, ledger))
    except Error as error:
        raise naming_the_model(error, documents_of(checkpoint, ledger), remedy) from None
    own = options.catalogue[found.table.dialect]
    implied = replace(own if own.is_target else options.catalogue["hf"], is_implied=True)
    # The part alone may fit other dialects too, which say less of it, so the tables are kept.
    checkpoint = replace(checkpoint, tensors=chosen, tables=found.closest, recognised=found)
    return replace(checkpoint, target=checkpoint.target or implied)

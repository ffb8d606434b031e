"""Choose and rename the source's tensors, before anything is recognised."""

from dataclasses import replace

from streamvit.checkpoint import Checkpoint, names, weights
from streamvit.checkpoint.documents import documents_of
from streamvit.dialects import parts
from streamvit.dialects.detect import candidates_for, naming_the_model
from streamvit.dialects.rewrite import rewrite
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.steps import ties
from streamvit.steps.hints import hints_for, tables_for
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
    documents, tensors = documents_of(checkpoint, ledger), checkpoint.tensors
    hints = hints_for(checkpoint, documents, options)
    with naming_the_model(documents, hints.way_out, always=True):
        telling = parts.telling(tensors, part)
        tables, prefix = candidates_for(telling, tables_for(checkpoint, options), hints)
        chosen = list(parts.take_part(tensors, tables[0], prefix, part, ledger))
    own = options.catalogue[tables[0].dialect]
    implied = replace(own if own.is_target else options.catalogue["hf"], is_implied=True)
    # The part alone may fit other dialects too, which say less of it, so the tables are kept.
    return replace(checkpoint, tensors=chosen, tables=tables, target=checkpoint.target or implied)

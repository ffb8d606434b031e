"""The stages that a source's tensors pass through, from its names to the target's."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.fit import Fit, drop_and_generate
from streamvit.dialects.read import read
from streamvit.dialects.write import add_aside, resize_in_place, write
from streamvit.ledger import Ledger
from streamvit.models import frames, positions
from streamvit.options import Options
from streamvit.quantization import guards
from streamvit.steps import ties
from streamvit.targets.registry import target_of
from streamvit.tensor import Tensor, stages
from streamvit.tensor.dtypes import DType


def translate(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Set up the stages. Each is a generator, so nothing happens until a tensor is asked for."""
    fit, dtype = checkpoint.fit, _precision(checkpoint, options)
    if fit and not fit.keeps_names:
        aside: list[Tensor] = []
        tensors = canonical(checkpoint, fit, options, aside, ledger)
        tensors = ties.for_target(tensors, fit)
        tensors = write(tensors, fit.model, fit.table, dtype)
        tensors = add_aside(tensors, aside, fit.source, options.unmapped == "keep", ledger)
        tensors = stages.distinct(tensors)
        tensors = guards.guard(tensors, checkpoint.bundles)
    else:
        tensors = edited_values(checkpoint, options)
        if fit:
            method = options.resize or fit.table.positions.resize
            tensors = resize_in_place(tensors, fit.source, fit.model, method, dtype)
    tensors = frames.check_applied(tensors, options.frames, fit.model if fit else None)
    return replace(checkpoint, translated=tensors)


def canonical(
    checkpoint: Checkpoint, fit: Fit, options: Options, aside: list[Tensor], ledger: Ledger
) -> Iterator[Tensor]:
    """Yield the model that the user asks for, in canonical form. Other tensors are set `aside`."""
    before, after = fit.source.model, fit.model
    tensors = read(edited_values(checkpoint, options), fit.source, aside, ledger)
    tensors = drop_and_generate(tensors, fit, ledger)
    tensors = positions.widen(tensors, before, after, _precision(checkpoint, options))
    tensors = positions.resize(tensors, before, after, options.resize or fit.table.positions.resize)
    return positions.move_prefix_rows(tensors, before, after)


def edited_values(checkpoint: Checkpoint, options: Options) -> Iterator[Tensor]:
    """Yield the source's tensors with the edits that need no model."""
    # Widening comes before any arithmetic, and rounding after it.
    wider = options.dtype if options.dtype is DType.FLOAT32 else None
    tensors: Iterable[Tensor] = stages.cast(checkpoint.tensors, wider)
    dtype = options.dtype_for(checkpoint.target)
    return frames.resize(tensors, options.frames, options.inflate, dtype)


def _precision(checkpoint: Checkpoint, options: Options) -> DType | None:
    """Get the type that arithmetic must be wide enough for, so that `finish` rounds once."""
    return target_of(checkpoint.target).precision or options.dtype_for(checkpoint.target)

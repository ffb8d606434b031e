"""The stages that a source's tensors pass through, from its names to the target's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from streamvit.checkpoint import names, quantisation, weights
from streamvit.checkpoint.source import Source
from streamvit.dialects.fit import Fit, drop_and_generate
from streamvit.dialects.read import read
from streamvit.dialects.rewrite import rewrite
from streamvit.dialects.write import add_aside, resize_in_place, write
from streamvit.jobs import gguf, mlx, ties
from streamvit.jobs.dequantise import described_as_floats
from streamvit.jobs.gguf.reading import in_its_architecture, warn_of_unknown_order
from streamvit.jobs.gguf.tensors import for_llama_cpp
from streamvit.jobs.options import Options
from streamvit.jobs.survey import documents_of, survey, tables_for, with_part
from streamvit.ledger import Ledger
from streamvit.models import frames, positions
from streamvit.tensor import Tensor, stages
from streamvit.tensor.dtypes import DType


@dataclass(frozen=True)
class Converted:
    source: Source  # As the stages get it: with the user's edits, and its ties settled.
    options: Options  # With the dialects that the source and --part imply.
    fit: Fit | None
    tensors: Iterator[Tensor]


def chain(
    tensors: Iterable[Tensor],
    fit: Fit | None,
    layers: Sequence[quantisation.Layer],
    options: Options,
    ledger: Ledger,
    *,
    loader_ties: bool = False,
) -> Iterator[Tensor]:
    """The stages, in order. Each is a generator, so nothing happens until a tensor is asked for."""
    dtype = _working_dtype(options)
    if fit and not fit.keeps_names:
        aside: list[Tensor] = []
        tensors = canonical(tensors, fit, options, aside, ledger)
        tensors = ties.for_target(tensors, fit, loader_ties=loader_ties)
        tensors = write(tensors, fit.model, fit.table, dtype)
        tensors = add_aside(tensors, aside, fit.source, options.unmapped == "keep", ledger)
        tensors = stages.distinct(tensors)
        tensors = quantisation.guard(tensors, layers)
    else:
        tensors = _edit_values(tensors, options)
        if fit:
            method = options.resize or fit.table.positions.resize
            tensors = resize_in_place(tensors, fit.source, fit.model, method, dtype)
    tensors = frames.check_applied(tensors, options.frames, fit.model if fit else None)
    tensors = stages.cast(tensors, dtype)
    if fit and options.is_for(gguf.TARGET):
        tensors = for_llama_cpp(tensors, fit, options, ledger)
    if fit and options.is_for(mlx.TARGET):
        tensors = mlx.for_mlx(tensors, fit, options, ledger)
    return ledger.account(tensors)


def canonical(
    tensors: Iterable[Tensor], fit: Fit, options: Options, aside: list[Tensor], ledger: Ledger
) -> Iterator[Tensor]:
    """The stages from a source's tensors to the model that the user asks for, in canonical form."""
    before, after = fit.source.model, fit.model
    tensors = read(_edit_values(tensors, options), fit.source, aside, ledger)
    tensors = drop_and_generate(tensors, fit, ledger)
    tensors = positions.widen(tensors, before, after, _working_dtype(options))
    tensors = positions.resize(tensors, before, after, options.resize or fit.table.positions.resize)
    return positions.move_prefix_rows(tensors, before, after)


def _working_dtype(options: Options) -> DType | None:
    """llama.cpp wants each tensor in a type of its own, which the last stage rounds it to."""
    return DType.FLOAT32 if options.is_for(gguf.TARGET) else options.output_dtype


def _edit_values(tensors: Iterable[Tensor], options: Options) -> Iterator[Tensor]:
    # Widening comes before any arithmetic, and rounding after it.
    tensors = stages.cast(tensors, options.dtype if options.dtype is DType.FLOAT32 else None)
    return frames.resize(tensors, options.frames, options.inflate, options.output_dtype)


def fit_of(source: Source, options: Options, ledger: Ledger) -> Fit | None:
    """Survey the source as the stages get it."""
    edited = list(_edit_values(source.tensors, options))
    return survey(edited, partial(documents_of, source, ledger), options, ledger)


def convert_tensors(
    source: Source, options: Options, ledger: Ledger, *, has_config: bool = False
) -> Converted:
    """Survey the headers, under the user's names for them, and then set up the stages.

    `has_config` is for an output that is loaded as a whole, with the config beside it.
    """
    options = in_its_architecture(source, options)
    if (options.only or options.drop) and (options.target or options.lora):
        # A head of its own must not pass for a tied one once it is left out.
        source = ties.settle(source, tables_for(source.tensors, options), ledger, drop=False)
    chosen = names.only_and_drop(source.tensors, options.only, options.drop, ledger)
    renamed = names.rename(chosen, options.rename)
    if options.rewrites:
        renamed = stages.distinct(rewrite(list(renamed), options.rewrites, options.dtype, ledger))
    if (options.target or options.part) and options.unmapped != "keep":
        renamed = weights.without_training_state(renamed, ledger)
    headers: Sequence[Tensor] = list(renamed)
    if options.part:
        headers, options = with_part(headers, documents_of(source, ledger), options, ledger)
    source = replace(source, tensors=headers)
    if has_config or options.target:
        source = described_as_floats(source, options, ledger)
    if options.target or options.lora:
        # With no target, a head that the source stores stays as it is.
        drop = bool(options.target or ledger.made)
        source = ties.settle(source, tables_for(headers, options), ledger, drop=drop)
    headers = source.tensors
    layers = []
    if options.target or options.dtype:
        layers = quantisation.find_layers(headers, lambda: source.side_files.config)
    if options.dtype:
        quantisation.check_cast(layers, options.dtype, ledger)
    with quantisation.explaining_misfit(layers if options.target else []):
        fit = fit_of(source, options, ledger)
    if fit:
        warn_of_unknown_order(source, fit, ledger)
    is_whole = bool(fit and fit.source.documents.config and not fit.model.absent)
    loader_ties = options.is_for(gguf.TARGET) or options.is_for(mlx.TARGET)
    loader_ties |= options.is_for("hf") and has_config and is_whole
    tensors = chain(headers, fit, layers, options, ledger, loader_ties=loader_ties)
    return Converted(source, options, fit, tensors)

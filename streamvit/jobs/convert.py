"""One conversion from end to end: handles first, and bytes last.

`prepare` reads headers and plans the place of every byte. `carry_out` moves the bytes.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence

from streamvit.checkpoint import names, quantisation, weights
from streamvit.checkpoint.source import Source
from streamvit.dialects.fit import Fit, drop_and_generate
from streamvit.dialects.read import read
from streamvit.dialects.rewrite import rewrite
from streamvit.dialects.write import add_aside, resize_in_place, write
from streamvit.engine.budget import Budget, MemoryUse, choose_budget
from streamvit.engine.loop import OnProgress, fill, ignore
from streamvit.engine.plan import plan_file, tensors_of
from streamvit.engine.publish import check_destination, publishing
from streamvit.engine.sinks.files import FileSink
from streamvit.formats import FileFormat
from streamvit.io import system
from streamvit.jobs.describe import describe, files_beside
from streamvit.jobs.options import Given, Options, parse_source
from streamvit.jobs.output import advise, choose_output, lay_out
from streamvit.jobs.report import Conversion, Report, hold_against, report_of
from streamvit.jobs.sources import open_sources
from streamvit.jobs.survey import survey, with_part
from streamvit.ledger import Ledger
from streamvit.models import frames, positions
from streamvit.tensor import Tensor, stages
from streamvit.tensor.device import Device
from streamvit.tensor.dtypes import DType


def convert(
    source: Given,
    output: str | os.PathLike[str],
    options: Options,
    on_progress: OnProgress = ignore,
) -> Report:
    return carry_out(prepare(source, output, options), on_progress)


def chain(
    tensors: Iterable[Tensor],
    fit: Fit | None,
    layers: Sequence[quantisation.Layer],
    options: Options,
    ledger: Ledger,
) -> Iterator[Tensor]:
    """The stages, in order. Each is a generator, so nothing happens until a tensor is asked for."""
    tensors = _edit_values(tensors, options)
    if fit:
        before, after = fit.source.model, fit.model
        method = options.resize or fit.table.positions.resize
        if fit.keeps_names:
            tensors = resize_in_place(tensors, fit.source, after, method, options.output_dtype)
        else:
            aside: list[Tensor] = []
            tensors = read(tensors, fit.source, aside, ledger)
            tensors = drop_and_generate(tensors, fit, ledger)
            tensors = positions.widen(tensors, before, after, options.output_dtype)
            tensors = positions.resize(tensors, before, after, method)
            tensors = positions.move_prefix_rows(tensors, before, after)
            tensors = write(tensors, after, fit.table, options.output_dtype)
            tensors = add_aside(tensors, aside, fit.source, options.unmapped == "keep", ledger)
            tensors = stages.distinct(tensors)
            tensors = quantisation.guard(tensors, layers)
    tensors = frames.check_applied(tensors, options.frames, fit.model if fit else None)
    tensors = stages.cast(tensors, options.output_dtype)
    return ledger.account(tensors)


def _edit_values(tensors: Iterable[Tensor], options: Options) -> Iterator[Tensor]:
    # Widening comes before any arithmetic, and rounding after it.
    tensors = stages.cast(tensors, options.dtype if options.dtype is DType.FLOAT32 else None)
    return frames.resize(tensors, options.frames, options.inflate, options.output_dtype)


def convert_tensors(
    source: Source, options: Options, ledger: Ledger
) -> tuple[Iterator[Tensor], Fit | None]:
    """Survey the headers, under the user's names for them, and then set up the stages."""
    chosen = names.only_and_drop(source.tensors, options.only, options.drop, ledger)
    renamed = names.rename(chosen, options.rename)
    if options.rewrites:
        renamed = stages.distinct(rewrite(list(renamed), options.rewrites, options.dtype, ledger))
    if (options.target or options.part) and options.unmapped != "keep":
        renamed = weights.without_training_state(renamed, ledger)
    headers = list(renamed)
    if options.part:
        headers, options = with_part(headers, source, options, ledger)
    layers = []
    if options.target or options.dtype:
        layers = quantisation.find_layers(headers, lambda: source.side_files.config)
    if options.dtype:
        quantisation.check_cast(layers, options.dtype, ledger)
    edited = list(_edit_values(headers, options))
    with quantisation.explaining_misfit(layers if options.target else []):
        fit = survey(edited, source, options, ledger)
    return chain(headers, fit, layers, options, ledger), fit


def prepare(given: Given, output_path: str | os.PathLike[str], options: Options) -> Conversion:
    started, ledger = time.monotonic(), Ledger()
    location, output = parse_source(given), choose_output(output_path, options)
    device = Device(options.device) if options.device else None
    earlier = MemoryUse.now()
    source = open_sources(location, options, ledger)
    converted, fit = convert_tensors(source, options, ledger)
    tensors = list(converted)  # A file's header lists them all, so the plan needs them all.
    description = describe(source, fit, options, output.has_shards, ledger)
    beside = files_beside(description, source, ledger)
    files = lay_out(tensors, beside, description.weights_stem, output, fit, options, ledger)
    # The index is published last.
    plan = [plan_file(*file) for file in {**files.beside, **files.weights}.items()]
    advise(output, files.older, plan, ledger)
    if options.strict:
        ledger.refuse_warnings()
    read_as = fit.source.table if fit else None
    return Conversion(
        options, source, read_as, output, files, plan, ledger, device, started, earlier
    )


def carry_out(conversion: Conversion, on_progress: OnProgress = ignore) -> Report:
    options, plan = conversion.options, conversion.plan
    like = hold_against(conversion, options.like) if options.like else None
    tensors = list(tensors_of(plan))
    budget = choose_budget(options.max_memory, options.threads, conversion.earlier, tensors)
    if options.dry_run:
        check_destination(conversion.destination, plan)
        resumed, peak = 0, budget.peak
    else:
        if like:
            like.insist(options.like)
        resumed, peak = _write(conversion, budget, on_progress), system.peak_memory()
    return report_of(conversion, like, resumed, peak)


def _write(conversion: Conversion, budget: Budget, on_progress: OnProgress) -> int:
    """Returns the bytes that an earlier run had written."""
    format = conversion.output.format
    with publishing(conversion.destination, conversion.plan) as journal:
        sink = FileSink(journal, budget, conversion.device)
        fill(sink, budget, on_progress)
        for file in conversion.plan:
            holds_weights = file.placements and file.name in conversion.files.weights
            if holds_weights and isinstance(format, FileFormat):
                format.validate(journal.folder.new / file.name)
    return sink.resumed

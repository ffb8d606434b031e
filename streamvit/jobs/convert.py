"""One conversion from end to end: handles first, and bytes last.

`prepare` reads headers and plans the place of every byte. `carry_out` moves the bytes.
"""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from streamvit.engine.budget import Budget, MemoryUse, choose_budget
from streamvit.engine.journal import Journal
from streamvit.engine.loop import OnProgress, fill, ignore
from streamvit.engine.plan import Plan, plan_file, tensors_of
from streamvit.engine.shares import make_on_cluster
from streamvit.engine.sinks.files import FileSink
from streamvit.formats import FileFormat
from streamvit.formats.registry import WRITABLE
from streamvit.io import system
from streamvit.io.files import watching
from streamvit.jobs.report import Report, hold_against, report_of
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.options.values import Given, parse_source
from streamvit.output import Output, leftovers
from streamvit.output.conversion import Conversion
from streamvit.output.inputs import inputs_of
from streamvit.steps.order import open_checkpoint, through_steps
from streamvit.targets import traits
from streamvit.targets.registry import check_quantize, output_and_target, target_in, target_of
from streamvit.tensor.device import Device


def convert(
    source: Given,
    output: str | os.PathLike[str],
    options: Options,
    on_progress: OnProgress = ignore,
) -> Report:
    return carry_out(prepare(source, output, options), on_progress)


def prepare(given: Given, output_path: str | os.PathLike[str], options: Options) -> Conversion:
    """Plan a conversion from the headers. Whatever refuses it does so here, before any byte."""
    output, options = output_and_target(os.fspath(output_path), options)
    check_quantize(options)
    with watching() as opened:
        conversion = _planned(given, output, options)
    ledger = conversion.ledger
    inputs = inputs_of(opened, conversion.source, conversion.files.beside, options, ledger)
    conversion = replace(conversion, output=replace(conversion.output, inputs=inputs))
    leftovers.advise(conversion)
    ledger.insist(options.accept, strict=options.strict)
    return conversion


def _planned(given: Given, output: Output, options: Options) -> Conversion:
    started, ledger = time.monotonic(), Ledger()
    location = parse_source(given)
    device = Device(options.device) if options.device and not options.cluster else None
    earlier = MemoryUse.now()
    source = open_checkpoint(location, options, ledger)
    if output.has_shards and target_in(WRITABLE.get(source.format)):
        options = options.implying("hf")  # Nothing loads a folder in the names of such a format.

    source = through_steps(source, options, ledger)
    source = target_of(source.target).finish(source, options, ledger)
    tensors = list(source.translated)  # A file's header lists them all, so the plan needs them all.
    system.return_free_memory()  # With 100,000 tensors, the stages' tables have left much.
    # A dialect that only --part implies keeps its tensors' form, and asks for no runtime's files.
    files = target_of(options.target).lay_out(source, tensors, output, options, ledger)
    traits.account(source.side_files, files.as_loaded, source.fit, ledger)
    system.return_free_memory()  # So has a large tokenizer.
    # The index is published last.
    plan = [plan_file(*file) for file in {**files.beside, **files.weights}.items()]
    if isinstance(output.format, FileFormat):
        ledger.note(*output.format.advise(max(file.size for file in plan)))
    read_as = source.fit.source.table if source.fit else None
    source = replace(source, fit=None, translated=())  # They have a record for every tensor.
    return Conversion(
        options, source, read_as, output, files, plan, ledger, device, started, earlier
    )


def carry_out(conversion: Conversion, on_progress: OnProgress = ignore) -> Report:
    """Write and publish a planned conversion, or in a dry run only check that it could be."""
    options, plan = conversion.options, conversion.plan
    leftovers.insist(conversion)
    like = hold_against(conversion, options.like) if options.like else None
    is_on_disk = isinstance(conversion.output.path, Path)
    budget = _budget(plan, options, conversion.device, conversion.earlier, is_on_disk)
    if options.dry_run:
        conversion.destination.check(plan)
        resumed, peak = 0, budget.peak
    else:
        if like:
            like.insist(options.like)
        resumed, peak = _write(conversion, budget, on_progress), system.peak_memory()
    return report_of(conversion, like, resumed, peak)


def _budget(
    plan: Plan, options: Options, device: Device | None, earlier: MemoryUse, is_on_disk: bool
) -> Budget:
    return choose_budget(
        options.max_memory,
        options.threads,
        earlier,
        list(tensors_of(plan)),
        pinned=bool(device and device.is_cuda),
        uploads=not is_on_disk,
    )


def _write(conversion: Conversion, budget: Budget, on_progress: OnProgress) -> int:
    """Fill the output's files, and return the bytes that an earlier run had written."""
    options, format = conversion.options, conversion.output.format
    with conversion.destination.publishing(conversion.plan) as journal:
        if options.cluster:
            own = Options(
                max_memory=options.max_memory, threads=options.threads, device=options.device
            )
            make = partial(_make_on_a_worker, own)
            resumed = make_on_cluster(options.cluster, journal, make, on_progress)
        else:
            resumed = _make(journal, budget, conversion.device, on_progress)
        for file in conversion.plan:
            holds_weights = file.placements and file.name in conversion.files.weights
            if journal.folder and holds_weights and isinstance(format, FileFormat):
                format.validate(journal.folder / file.name)
    return resumed


def _make(journal: Journal, budget: Budget, device: Device | None, on_progress: OnProgress) -> int:
    sink = FileSink(journal, budget, device)
    fill(sink, budget, on_progress)
    return sink.resumed


def _make_on_a_worker(options: Options, journal: Journal, on_progress: OnProgress) -> int:
    device = Device(options.device) if options.device else None
    budget = _budget(journal.plan, options, device, MemoryUse.now(), journal.folder is not None)
    return _make(journal, budget, device, on_progress)

"""One conversion from end to end: handles first, bytes last."""

import os
import time
from functools import cache

from streamvit import outputs
from streamvit.describing import describe
from streamvit.engine import system
from streamvit.engine.budget import MemoryUse, choose_budget
from streamvit.engine.output import staging
from streamvit.engine.plan import plan_file
from streamvit.engine.slabs import OnProgress, fill_files
from streamvit.formats.base import FileFormat
from streamvit.formats.sources import open_source
from streamvit.options import OutputOptions, ResourceOptions, TensorOptions
from streamvit.pipeline import build_pipeline
from streamvit.report import Report, account
from streamvit.values import parse_path


def run(
    location: str | os.PathLike[str],
    options: TensorOptions,
    output: OutputOptions,
    resources: ResourceOptions,
    on_progress: OnProgress = lambda progress: None,
) -> Report:
    started = time.monotonic()
    earlier = MemoryUse.now()
    source = open_source(parse_path("source", location), options.key)
    read_config = cache(source.read_config)
    pipeline = build_pipeline(
        source.tensors, read_config, options, needs_model=bool(output.pipeline)
    )
    tensors, ledger, translation = pipeline.tensors, pipeline.ledger, pipeline.translation
    counts = account(source.tensors, tensors, ledger)

    is_sharded = output.max_shard_size is not None
    description = describe(translation, read_config() if is_sharded else None, options)
    laid_out = outputs.lay_out(pipeline, options, output, description.config, source.folder)
    # The index is published last.
    plan = [plan_file(*file) for file in {**laid_out.beside, **laid_out.weights}.items()]
    budget = choose_budget(resources.max_memory, resources.threads, plan, earlier)

    with staging(
        output.path, plan, older=laid_out.older, overwrite=output.overwrite, protected=source.parts
    ) as folder:
        fill_files(plan, folder, budget, on_progress)
        for file in plan:
            holds_weights = file.placements and file.name in laid_out.weights
            if holds_weights and isinstance(output.format, FileFormat):
                output.format.validate(folder / file.name)

    read_as = translation.reading.table if translation else None
    return Report(
        source=str(source.path),
        source_format=source.format.name,
        source_dialect=read_as.dialect if read_as else None,
        model=read_as.kind.name if read_as else None,
        output=str(output.path),
        format=output.format.name,
        target=options.target.name if options.target else None,
        files=[str(output.path / file.name if output.is_folder else output.path) for file in plan],
        tensors_read=len(source.tensors) + len(source.left_out),
        tensors_written=len(tensors),
        unchanged=counts["unchanged"],
        renamed=counts["renamed"],
        fused=counts["fused"],
        split=counts["split"],
        cast=counts["cast"],
        generated=pipeline.generated,
        changed=pipeline.changed,
        dropped={**source.left_out, **ledger.dropped},
        kept_unmapped=ledger.kept,
        bytes_written=sum(file.size for file in plan),
        seconds=round(time.monotonic() - started, 3),
        peak_memory=system.peak_memory(),
        notes=[
            *source.notes,
            *ledger.notes,
            *description.notes,
            *laid_out.notes,
            *outputs.advise(output, {file.name: file.size for file in plan}),
        ],
    )

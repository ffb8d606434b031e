"""From a job to the place of every byte of its output, by headers alone."""

import time
from dataclasses import dataclass
from functools import cache

from streamvit import outputs
from streamvit.engine.budget import MemoryUse
from streamvit.engine.output import Destination
from streamvit.engine.plan import Plan, plan_file
from streamvit.formats.sources import Source, open_source
from streamvit.lazy.device import Device
from streamvit.options import Job
from streamvit.pipeline.building import Pipeline, build_pipeline
from streamvit.pipeline.describing import describe


@dataclass(frozen=True)
class Conversion:
    """All that the headers decide."""

    job: Job
    source: Source
    pipeline: Pipeline
    output: outputs.Output
    plan: Plan
    notes: list[str]
    device: Device | None
    started: float
    earlier: MemoryUse  # From before the source was opened.

    @property
    def destination(self) -> Destination:
        options = self.job.output
        return Destination(options.path, self.output.older, options.overwrite, self.source.parts)

    def path_of(self, name: str) -> str:
        options = self.job.output
        return str(options.path / name if options.is_folder else options.path)


def prepare(job: Job) -> Conversion:
    started, options, output = time.monotonic(), job.tensors, job.output
    device = Device(job.resources.device) if job.resources.device else None
    earlier = MemoryUse.now()
    source = open_source(job.source, options.key)
    read_config = cache(source.read_config)
    pipeline = build_pipeline(
        source.tensors, read_config, options, needs_model=bool(output.pipeline)
    )
    is_sharded = output.max_shard_size is not None
    description = describe(pipeline.translation, read_config() if is_sharded else None, options)
    laid_out = outputs.lay_out(pipeline, options, output, description.config, source.folder)
    # The index is published last.
    plan = [plan_file(*file) for file in {**laid_out.beside, **laid_out.weights}.items()]
    notes = [*source.notes, *pipeline.ledger.notes, *description.notes, *laid_out.notes]
    return Conversion(job, source, pipeline, laid_out, plan, notes, device, started, earlier)

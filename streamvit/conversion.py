"""One conversion from end to end: handles first, bytes last."""

import os
import time
from collections.abc import Iterator, Sequence

from streamvit.engine import system
from streamvit.engine.budget import MemoryUse, choose_budget
from streamvit.engine.output import staging
from streamvit.engine.plan import PlannedFile, plan_file
from streamvit.engine.slabs import OnProgress, fill_files
from streamvit.errors import Error, listing
from streamvit.formats.base import FileFormat, Files, FolderWriter
from streamvit.formats.folders import other_weights
from streamvit.formats.registry import FILE_FORMATS
from streamvit.formats.sources import open_source
from streamvit.options import OutputOptions, ResourceOptions, TensorOptions, parse_path
from streamvit.pipeline import build_pipeline
from streamvit.report import Report, account
from streamvit.tensor import Tensor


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
    pipeline = build_pipeline(source, options)
    tensors = list(pipeline.tensors)
    counts = account(source.tensors, tensors, pipeline.ledger)
    plan = [plan_file(name, segments) for name, segments in _lay_out(tensors, output).items()]
    budget = choose_budget(resources.max_memory, resources.threads, plan, earlier)

    older = output.writer.older if isinstance(output.writer, FolderWriter) else None
    with staging(
        output.path, plan, older=older, overwrite=output.overwrite, protected=source.parts
    ) as folder:
        fill_files(plan, folder, budget, on_progress)
        for file in plan:
            if file.placements and isinstance(output.format, FileFormat):
                output.format.validate(folder / file.name)

    model, ledger = pipeline.model, pipeline.ledger
    return Report(
        source=str(source.path),
        source_format=source.format.name,
        source_dialect=model.table.dialect if model else None,
        model=model.table.model if model else None,
        output=str(output.path),
        format=output.format.name,
        target=options.target,
        files=[str(output.path / file.name if older else output.path) for file in plan],
        tensors_read=len(source.tensors) + len(source.left_out),
        tensors_written=len(tensors),
        unchanged=counts["unchanged"],
        renamed=counts["renamed"],
        fused=counts["fused"],
        split=counts["split"],
        cast=counts["cast"],
        generated={tensor.name: tensor.generated for tensor in tensors if tensor.generated},
        dropped={**source.left_out, **ledger.dropped},
        kept_unmapped=ledger.kept,
        bytes_written=sum(file.size for file in plan),
        seconds=round(time.monotonic() - started, 3),
        peak_memory=system.peak_memory(),
        notes=[*ledger.notes, *_advice(output, plan)],
    )


def _lay_out(tensors: Sequence[Tensor], output: OutputOptions) -> Files:
    for tensor in tensors:
        if tensor.dtype not in output.writer.dtypes:
            able = [format.name for format in FILE_FORMATS if tensor.dtype in format.dtypes]
            raise Error(
                f"{tensor.name!r} is {tensor.dtype}, which the {output.format.name} format cannot "
                f"hold. These can: {', '.join(able)}."
            )
    if isinstance(output.writer, FolderWriter):
        return output.writer.lay_out(tensors)
    return {output.path.name: output.writer.lay_out(tensors)}


def _advice(output: OutputOptions, plan: Sequence[PlannedFile]) -> Iterator[str]:
    if isinstance(output.format, FileFormat):
        yield from output.format.advise(max(file.size for file in plan))
    if isinstance(output.writer, FolderWriter) and (
        others := other_weights(output.path, {file.name for file in plan})
    ):
        yield f"{output.path} also holds {listing(others)}, which a loader may prefer."

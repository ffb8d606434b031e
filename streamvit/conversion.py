"""One conversion from end to end: handles first, bytes last."""

import os
import time
from collections.abc import Mapping, Sequence

from streamvit.engine import system
from streamvit.engine.budget import choose_budget
from streamvit.engine.output import staging
from streamvit.engine.plan import plan_file
from streamvit.engine.slabs import OnProgress, fill_files
from streamvit.errors import Error, listing
from streamvit.formats.base import Segment
from streamvit.formats.registry import FORMATS
from streamvit.formats.shards import checkpoint_names, lay_out_folder
from streamvit.formats.sources import open_source, other_weights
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
    earlier_peak = system.peak_memory()
    source = open_source(parse_path("source", location))
    pipeline = build_pipeline(source, options)
    tensors = list(pipeline.tensors)
    counts = account(source.contents.tensors, tensors, pipeline.ledger)
    plan = [plan_file(name, segments) for name, segments in _lay_out(tensors, output).items()]
    budget = choose_budget(resources.max_memory, resources.threads, len(tensors), earlier_peak)

    is_folder = output.max_shard_size is not None
    with staging(
        output.path,
        plan,
        older_files=checkpoint_names(output.format) if is_folder else None,
        overwrite=output.overwrite,
        protected=source.paths,
    ) as folder:
        fill_files(plan, folder, source.contents.checksums, budget, on_progress)
        for file in plan:
            if file.placements:
                output.format.validate(folder / file.name)

    model, ledger = pipeline.model, pipeline.ledger
    ledger.notes.extend(output.format.advise(max(file.size for file in plan)))
    if is_folder and (others := other_weights(output.path, {file.name for file in plan})):
        ledger.notes.append(
            f"{output.path} also holds {listing(others)}, which a loader may prefer."
        )
    return Report(
        source=str(source.path),
        source_format=source.format.name,
        source_dialect=model.table.dialect if model else None,
        model=model.table.model if model else None,
        output=str(output.path),
        format=output.format.name,
        target=options.target,
        files=[str(output.path / file.name if is_folder else output.path) for file in plan],
        tensors_read=len(source.contents.tensors),
        tensors_written=len(tensors),
        unchanged=counts["unchanged"],
        renamed=counts["renamed"],
        fused=counts["fused"],
        split=counts["split"],
        cast=counts["cast"],
        generated={tensor.name: tensor.generated for tensor in tensors if tensor.generated},
        dropped=ledger.dropped,
        kept_unmapped=ledger.kept,
        bytes_written=sum(file.size for file in plan),
        seconds=round(time.monotonic() - started, 3),
        peak_memory=system.peak_memory(),
        notes=ledger.notes,
    )


def _lay_out(tensors: Sequence[Tensor], output: OutputOptions) -> Mapping[str, Sequence[Segment]]:
    format = output.format
    for tensor in tensors:
        if tensor.dtype not in format.dtypes:
            able = [name for name, other in FORMATS.items() if tensor.dtype in other.dtypes]
            raise Error(
                f"{tensor.name!r} is {tensor.dtype}, which the {format.name} format cannot hold. "
                f"These can: {', '.join(able)}."
            )
    if output.max_shard_size is None:
        return {output.path.name: format.lay_out(tensors)}
    return lay_out_folder(format, tensors, output.max_shard_size)

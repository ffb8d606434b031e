"""Does an output hold what a job gives? It is read back as any source is."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from streamvit.comparison import Comparison, Side, compare_sides
from streamvit.conversion import Conversion, prepare
from streamvit.engine.budget import MemoryUse
from streamvit.engine.plan import PlannedFile
from streamvit.engine.progress import OnProgress
from streamvit.errors import Error, TransientError, explaining
from streamvit.formats.base import FileFormat
from streamvit.formats.shards import INDEX_ENDING
from streamvit.formats.sources import Source, open_source
from streamvit.lazy.deviation import Tolerance
from streamvit.options import Job


def verify(job: Job, on_progress: OnProgress) -> Comparison:
    earlier = MemoryUse.now()
    conversion = prepare(job)
    labels = str(job.source), str(job.output.path)
    with explaining(f"read {job.output.path}"):
        job.output.path.stat()
    try:
        written = _open_output(conversion)
    except TransientError:
        raise
    except Error as error:
        faults = [str(error)]
        return Comparison(
            first=labels[0], second=labels[1], same=False, shapes={}, dtypes={}, faults=faults
        )

    expected, found = Side(labels[0], conversion.pipeline.tensors), Side(labels[1], written.tensors)
    comparison = compare_sides(expected, found, Tolerance(), job.resources, earlier, on_progress)
    faults = [*comparison.faults, *_file_faults(conversion, written)]
    same = comparison.same and not (comparison.dtypes or faults)
    return replace(comparison, same=same, faults=faults)


def _open_output(conversion: Conversion) -> Source:
    output, target = conversion.job.output, conversion.job.tensors.target
    if output.max_shard_size is not None:
        # A loader might prefer another checkpoint of the folder, but that is not the one in doubt.
        index = output.path / conversion.plan[-1].name
        return open_source(index if index.exists() else output.path, ".")
    can_wrap = isinstance(output.format, FileFormat) and output.format.lay_out_under
    return open_source(
        output.path, target.wrapper if target and can_wrap and target.wrapper else "."
    )


def _file_faults(conversion: Conversion, written: Source) -> Iterator[str]:
    """What the tensors cannot show: the format, and the files that go with the weights."""
    output = conversion.job.output
    if written.format is not output.format:
        yield (
            f"{output.path} is in the {written.format.name} format, where these options give "
            f"{output.format.name}."
        )
        return
    for file in conversion.plan:
        if file.name in conversion.output.beside or file.name.endswith(INDEX_ENDING):
            path = output.path / file.name
            if not os.path.isfile(path):
                yield f"{path} is missing."
            elif not _holds(path, file):
                yield f"{path} is not as these options give it."


def _holds(path: Path, file: PlannedFile) -> bool:
    """Such a file is a literal, or a copy of one of the source's."""
    with explaining(f"read {path}"), path.open("rb") as stream:
        return path.stat().st_size == file.size and all(
            stream.read(len(piece)) == piece for piece in _pieces(file)
        )


def _pieces(file: PlannedFile) -> Iterator[bytes]:
    step = 1 << 20
    yield from (literal for _, literal in file.literals)
    for placement in file.placements:
        for start in range(0, placement.tensor.nbytes, step):
            yield placement.tensor[start : start + step].numpy().tobytes()

"""Check an output: against its plan byte for byte, and then against its source as a model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from zlib_ng import zlib_ng

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.source import open_source
from streamvit.engine.loop import OnProgress
from streamvit.engine.plan import PlannedFile
from streamvit.engine.sinks.comparison import Tolerance
from streamvit.errors import Error, ExternalError, NotFoundError, explaining
from streamvit.io.files import File
from streamvit.io.remote.paths import Location
from streamvit.jobs import second_opinion
from streamvit.jobs.diff import Comparison, Side, compare_sides
from streamvit.ledger import Ledger
from streamvit.output import leftovers
from streamvit.output.conversion import Conversion
from streamvit.sizes import MIB

_STEP = 1 * MIB


def verify(conversion: Conversion, on_progress: OnProgress) -> Comparison:
    options, output = conversion.options, conversion.output
    path = output.path
    labels = conversion.source.name, str(path)
    # A file that is split has numbers in its names.
    first = path if output.is_folder else output.path_of(conversion.plan[-1].name)
    with explaining(f"read {path}"):
        if not first.exists():
            raise NotFoundError(f"Cannot read {path}: No such file or directory. Check the path.")
    try:
        written = open_output(conversion)
    except ExternalError:
        raise
    except Error as error:
        faults = [str(error)]
        return Comparison(
            first=labels[0], second=labels[1], same=False, shapes={}, dtypes={}, faults=faults
        )

    expected, found = Side(labels[0], conversion.ledger.written), Side(labels[1], written.tensors)
    comparison = compare_sides(
        expected, found, Tolerance(), options, conversion.earlier, on_progress
    )
    tensors_agree = comparison.same and not comparison.dtypes
    faults = [*comparison.faults, *_file_faults(conversion, written, tensors_agree)]
    if tensors_agree:
        faults += second_opinion.faults_of(conversion, written, on_progress)
    warnings = conversion.ledger.warnings
    return replace(comparison, same=tensors_agree and not faults, faults=faults, warnings=warnings)


def open_output(conversion: Conversion) -> Checkpoint:
    """Open all the tensors of the output's files, under the names that they are stored by."""
    output = conversion.output
    if output.has_shards:
        # A loader might prefer another checkpoint of the folder, but that is not the one in doubt.
        index = output.path / conversion.plan[-1].name
        return open_source(index if index.exists() else output.path, ".", Ledger())
    key = conversion.files.wrapper or "."
    if output.is_folder:
        return open_source(output.path, key, Ledger())
    paths = [output.path_of(each.name) for each in conversion.plan]
    if missing := next((path for path in paths if not path.exists()), None):
        raise NotFoundError(f"{missing} is missing.")
    files = [open_source(path, key, Ledger()) for path in paths]
    return replace(files[-1], tensors=[tensor for each in files for tensor in each.tensors])


def _file_faults(conversion: Conversion, written: Checkpoint, tensors_agree: bool) -> Iterator[str]:
    """Name the faults that no tensor shows: in the format, its framing and the files beside."""
    output = conversion.output
    if written.format != output.format.name:
        yield (
            f"{output.path} is in the {written.format} format, where these options give "
            f"{output.format.name}."
        )
        return
    planned = {Path(file.name).parts[0] for file in conversion.plan}
    for path in conversion.files.older(output.home) if conversion.files.older else ():
        if path.name not in planned:
            yield f"{path} is left from another checkpoint, and a loader may take it."
    yield from leftovers.unaccepted(conversion)
    for file in conversion.plan:
        path = output.path_of(file.name)
        is_beside = file.name in conversion.files.beside
        if not path.is_file():
            yield f"{path} is missing."
        elif (tensors_agree or is_beside) and not holds(path, file, is_beside=is_beside):
            yield f"{path} is not as these options give it."


def holds(path: Location, file: PlannedFile, *, is_beside: bool) -> bool:
    """Does the file have every planned byte, the weights' aside?"""
    found = File.at(path)
    with found.open() as read_into:

        def read(offset: int, size: int) -> bytes:
            read_into(offset, piece := memoryview(bytearray(size)))
            return piece.tobytes()

        return found.size == file.size and all(
            read(offset, len(piece)) == piece for offset, piece in _pieces(file, is_beside, read)
        )


def _pieces(
    file: PlannedFile, is_beside: bool, read: Callable[[int, int], bytes]
) -> Iterator[tuple[int, bytes]]:
    yield from file.literals
    crcs: dict[str, int] = defaultdict(int)
    for placement in file.placements if is_beside or file.late else ():
        tensor = placement.tensor
        for start in range(0, tensor.nbytes, _STEP):
            for offset, stretch in placement.extents.locate(
                start, min(_STEP, tensor.nbytes - start)
            ):
                if is_beside:  # A copy of one of the source's files.
                    yield offset, tensor[start : start + _STEP].numpy().tobytes()
                else:
                    found = read(offset, stretch.stop - stretch.start)
                    crcs[tensor.name] = zlib_ng.crc32(found, crcs[tensor.name])
    yield from ((offset, late.render(crcs)) for offset, late in file.late)

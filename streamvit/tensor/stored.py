"""Arrays that lie in files just as they are, whose bytes can so pass without any work."""

from collections.abc import Iterable
from itertools import groupby
from math import prod
from operator import itemgetter

from streamvit.io.files import File, FileBytes
from streamvit.io.workspace import Buffer
from streamvit.tensor.arrays import Array, Flattened, Joined, Strided


def read_together(arrays: Iterable[Array], memory: Buffer) -> Buffer | None:
    """Read the arrays' bytes in a row, with one read for all that are neighbours in a file.

    None unless each lies in a local file just as it is.
    """
    stretches: list[tuple[File, range]] = []
    for array in arrays:
        if not (found := stored_bytes(array)):
            return None
        for file, span in found:
            if stretches and stretches[-1][0] is file and stretches[-1][1].stop == span.start:
                span = range(stretches.pop()[1].start, span.stop)
            stretches.append((file, span))
    if any(file.is_remote for file, _ in stretches):
        return None
    size = 0
    for file, own in groupby(stretches, itemgetter(0)):
        with file.open() as read:
            for _, span in own:
                read(span.start, memory[size : size + len(span)].data)
                size += len(span)
    return memory[:size]


def stored_bytes(array: Array) -> list[tuple[File, range]] | None:
    """List the stretches of files that hold the array as it is. None if it needs work."""
    match array:
        case Strided(FileBytes() as data, dtype, shape, _, offset) if array.is_contiguous:
            start, size = offset * dtype.size, prod(shape) * dtype.size
            if isinstance(data.place, int) and size:
                return [(data.file, range(data.place + start, data.place + start + size))]
            return [(data.file, span) for span in data.extents.spans(start, size)]
        case Strided(Flattened(inner), _, shape, _, offset) if len(inner.shape) == 1:
            run = inner.crop((range(offset, offset + prod(shape)),))
            return stored_bytes(run) if array.is_contiguous else None
        case Joined(members, axis) if prod(array.shape[:axis]) == 1:
            found = [stored_bytes(member) for member in members]
            return None if None in found else [each for spans in found for each in spans or ()]
    return None

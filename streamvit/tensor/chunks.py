"""Put an array together from the boxes that ranks, or a chunked store, saved it in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from streamvit.tensor.arrays import Array, Joined
from streamvit.tensor.boxes import Box


@dataclass(frozen=True, slots=True)
class Chunk:
    """A box of an array, as one of several ranks or a chunked store saved it."""

    box: Box
    array: Array


def assemble(box: Box, chunks: Sequence[Chunk]) -> Array | None:
    """Join chunks into this box. None if they leave a gap or overlap, or need a crooked cut."""
    if len(chunks) == 1:
        return chunks[0].array if chunks[0].box == box else None
    for axis, extent in enumerate(box):
        layers = _layers(chunks, axis)
        starts = [indices.start for indices in layers]
        stops = [indices.stop for indices in layers]
        if len(layers) > 1 and [*starts, extent.stop] == [extent.start, *stops]:
            members = []
            for indices, layer in layers.items():
                member = assemble((*box[:axis], indices, *box[axis + 1 :]), layer)
                if member is None:
                    return None
                members.append(member)
            return Joined(tuple(members), axis)
    return None


def _layers(chunks: Sequence[Chunk], axis: int) -> dict[range, list[Chunk]]:
    """Group the chunks by their indices along an axis, in that order."""
    layers = defaultdict(list)
    for chunk in sorted(chunks, key=lambda chunk: chunk.box[axis].start):
        layers[chunk.box[axis]].append(chunk)
    return layers

"""Bring the rows of Q and K into the canonical order, where a config says that they have another.

The canonical rotary embedding pairs a head's two halves. An interleaved one pairs neighbours.
"""

import re

from streamvit.errors import UsageError
from streamvit.models.model import Model
from streamvit.tensor import Tensor, boxes
from streamvit.tensor.arrays import Joined

INTERLEAVED = "interleaved_rope"  # The fact: the share of each head that rotates in that way.

_ROTATED = re.compile(r"(.*)block\.\d+\.[qk]\.(weight|bias)")


def deinterleaved(tensor: Tensor, model: Model) -> Tensor:
    """Put the rows of each head of Q or K into halves, if the model has them interleaved."""
    found = _ROTATED.fullmatch(tensor.name)
    if not (found and (share := model.facts.get(found[1] + INTERLEAVED))):
        return tensor
    if not (width := model.facts.get(f"{found[1]}head_width")):
        raise UsageError("The rows of Q and K go by their heads. Give their number with --heads.")
    heads = tensor.array.reshape((tensor.shape[0] // width, width, *tensor.shape[1:]))
    count, rows, *rest = boxes.whole(heads.shape)
    rotated = int(width * share)
    runs = (rows[0:rotated:2], rows[1:rotated:2], rows[rotated:])
    array = Joined(tuple(heads.crop((count, each, *rest)) for each in runs if each), axis=1)
    return tensor.altered(array.reshape(tensor.shape), "reordered, as rope_traditional was set")

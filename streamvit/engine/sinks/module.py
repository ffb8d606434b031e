"""The sink that fills the parameters and buffers of a live torch module, where they are."""

from collections.abc import Mapping, Sequence
from typing import Any

from streamvit.engine.budget import Budget
from streamvit.engine.sinks import Sink, Slab
from streamvit.io.workspace import Buffer
from streamvit.sizes import MIB
from streamvit.tensor import Tensor, boxes
from streamvit.tensor.device import Device

# One thread, so that of two names for a tied parameter the later prevails, as in torch.
BUDGET = Budget(threads=1, slab=4 * MIB, peak=0, unwritten=0)


class ModuleSink(Sink[None]):
    """Fills the torch tensors of `places`, which have the tensors' names, shapes and dtypes."""

    # A slab goes straight to its place, and the device cuts it into pieces that overlap in time.
    slab_size = 128 * MIB
    checksums_first = True  # A refusal must leave the module as it was.
    overflow_remedy = "Build the model in a wider dtype."

    def __init__(
        self, tensors: Sequence[Tensor], places: Mapping[str, Any], *, verifies_checksums: bool
    ) -> None:
        self.sides = [tensors]
        self.verifies_checksums = verifies_checksums
        self._places = places
        self._devices = {name: Device(name) for name in {each.device for each in places.values()}}
        self.device = next((each for each in self._devices.values() if each.is_cuda), None)
        for device in self._devices.values():
            device.wait()  # The caller's stream may still be at work on the parameters.

    def take(self, slab: Slab, memory: Buffer) -> None:
        tensor, place = slab.tensor, self._places[slab.tensor.name]
        workspace = slab.readers[0].workspace(tensor.name, memory)
        out = place.detach()[boxes.as_index(slab.box)]
        self._devices[place.device].fill(tensor.array.crop(slab.box), out, workspace)

"""Gather a model's facts from its tensors, its config and the user, and hold them to agree."""

from collections.abc import Mapping
from typing import Any

from streamvit.dialects.canonical import Slot
from streamvit.dialects.rules import Table
from streamvit.errors import Error
from streamvit.tensor import Tensor


class Geometry:
    def __init__(self, table: Table) -> None:
        self.facts = dict(table.facts)
        self._table = table
        self._witnesses = dict.fromkeys(table.facts, f"the {table.dialect} dialect")

    def learn(self, fact: str, value: int | str, witness: str) -> None:
        known = self.facts.setdefault(fact, value)
        first_witness = self._witnesses.setdefault(fact, witness)
        if known != value:
            raise Error(
                f"The model's {fact} is {known!r} according to {first_witness}, but {value!r} "
                f"according to {witness}. Check that they belong to one model."
            )

    def measure(self, tensor: Tensor, slot: Slot, index: int | None) -> None:
        """Learn from a canonical tensor."""
        origin = tensor.origins[0]
        if len(tensor.shape) != len(slot.sizes):
            raise Error(
                f"{origin!r} has the shape {list(tensor.shape)}, where "
                f"[{', '.join(slot.sizes)}] is expected. Check that it belongs to this model."
            )
        for size, value in zip(slot.sizes, tensor.shape, strict=True):
            self.learn(size, value, f"the shape of {origin!r}")
        if index is not None:
            depth = f"{slot.scope}depth"
            self.facts[depth] = max(index + 1, int(self.facts.get(depth, 0)))
            self._witnesses[depth] = "its tensors"

    def consult(self, config: Mapping[str, Any]) -> None:
        """Learn from config.json. Of several fields for one switch, one that is on wins."""
        for fact, paths in self._table.config.items():
            values = [_field(config, path) for path in paths]
            if stated := [value for value in values if isinstance(value, int | str)]:
                self.learn(fact, next(filter(None, stated), stated[0]), "config.json")


def _field(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config

"""Gather a model's facts from its tensors, its config and the user, and hold them to agree."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from streamvit.dialects.canonical import Slot
from streamvit.dialects.model import Facts, within
from streamvit.dialects.rules import Table
from streamvit.errors import Error
from streamvit.tensor import Tensor

_COUNTS = ("depth", "heads", "head_width", "width")


class Geometry:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._facts: dict[str, Any] = {}
        self._witnesses: dict[str, str] = {}

    def learn(self, fact: str, value: Any, witness: str) -> None:
        is_count = fact.rpartition(".")[2] in _COUNTS
        if is_count and isinstance(value, float) and value.is_integer():
            value = int(value)
        if is_count and not (type(value) is int and value > 0):
            raise Error(
                f"The model's {fact} is {value!r} according to {witness}, and must be a whole "
                "number above zero. Check that it belongs to this model."
            )
        known = self._facts.setdefault(fact, value)
        first_witness = self._witnesses.setdefault(fact, witness)
        if known is not value and known != value:
            raise Error(
                f"The model's {fact} is {known!r} according to {first_witness}, but {value!r} "
                f"according to {witness}. Check that they belong to one model."
            )

    def measure(self, tensor: Tensor, slot: Slot, index: int | None) -> None:
        """Learn from a canonical tensor."""
        if len(tensor.shape) != len(slot.sizes) or 0 in tensor.shape:
            raise Error(
                f"{tensor.origin!r} has the shape {list(tensor.shape)}, where "
                f"[{', '.join(slot.sizes)}] is expected. Check that it belongs to this model."
            )
        for size, value in zip(slot.sizes, tensor.shape, strict=True):
            self.learn(size, value, f"the shape of {tensor.origin!r}")
        if index is not None:
            depth = f"{slot.scope}depth"
            self._facts[depth] = max(index + 1, self._facts.get(depth, 0))
            self._witnesses[depth] = "its tensors"

    def conclude(self, names: Collection[str]) -> Facts:
        """What was learned, the dialect's own defaults, and what follows from both."""
        for scope in self._table.kind.scopes:
            self._divide_into_heads(scope)
        facts = {**self._table.facts, **self._facts}
        for scope in self._table.kind.scopes:
            derived = _derived(within(scope, facts), f"{scope}block.0.gate.weight" in names)
            facts |= {scope + fact: value for fact, value in derived}
        return facts

    def _divide_into_heads(self, scope: str) -> None:
        facts = within(scope, {**self._table.facts, **self._facts})
        width = facts.get("query_width", facts.get("width"))
        if "heads" in facts and isinstance(width, int):
            witness = self._witnesses.get(f"{scope}heads", "its dialect")
            self.learn(f"{scope}heads", facts["heads"], witness)
            if width % facts["heads"]:
                raise Error(
                    f"The model's {scope}width of {width} does not divide into {facts['heads']} "
                    f"heads, as {witness} has it. Check the number."
                )
            self.learn(f"{scope}head_width", width // facts["heads"], witness)
        elif _divides(facts.get("head_width"), width):
            self._facts[f"{scope}heads"] = facts.get("query_width", width) // facts["head_width"]


def _divides(part: object, whole: object) -> bool:
    return isinstance(part, int) and isinstance(whole, int) and part > 0 and whole % part == 0


def _derived(facts: Mapping[str, Any], is_gated: bool) -> Iterator[tuple[str, Any]]:
    """The sizes again, in the forms that configs have."""
    if "patch_height" in facts and "patch_width" in facts:
        yield "patch_size", square_or_pair(facts["patch_height"], facts["patch_width"])
    if _divides(facts.get("head_width"), facts.get("key_width")):
        yield "key_heads", facts["key_width"] // facts["head_width"]
    width, mlp_width = facts.get("width"), facts.get("mlp_width")
    if isinstance(width, int) and isinstance(mlp_width, int):
        ratio = (mlp_width * 3 // 2 if is_gated else mlp_width) // width
        # DINOv2's SwiGLU has two thirds of the nominal width, rounded up to a multiple of 8.
        if mlp_width == ((ratio * width * 2 // 3 + 7) // 8 * 8 if is_gated else ratio * width):
            yield "mlp_ratio", ratio


def square_or_pair(height: int, width: int) -> int | list[int]:
    return height if height == width else [height, width]

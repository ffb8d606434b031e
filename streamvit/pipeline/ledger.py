"""The record of what a conversion did other than carry tensors across."""

from dataclasses import dataclass, field

from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Ledger:
    dropped: dict[str, str] = field(default_factory=dict)  # Each source name, with the reason.
    kept: list[str] = field(default_factory=list)  # Written under their own names, with no rule.
    notes: list[str] = field(default_factory=list)

    def drop(self, tensor: Tensor, reason: str) -> None:
        self.dropped.update(dict.fromkeys(tensor.origins, reason))

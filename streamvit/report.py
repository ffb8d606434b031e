"""What a conversion did, with every tensor accounted for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `convert`. `--json` prints these fields, and docs/python.md explains them."""

    source: str
    source_format: str
    source_dialect: str | None
    model: str | None
    output: str
    format: str
    target: str | None
    files: Sequence[str]
    tensors_read: int
    tensors_written: int
    unchanged: int
    renamed: int
    fused: int
    split: int
    cast: int
    generated: Mapping[str, str]
    changed: Mapping[str, str]
    dropped: Mapping[str, str]
    kept_unmapped: Sequence[str]
    bytes_written: int
    seconds: float
    peak_memory: int
    notes: Sequence[str]


def account(read: Sequence[Tensor], written: Sequence[Tensor], ledger: Ledger) -> Counter[str]:
    """Count the written tensors by their fate, once sure that no source tensor is lost."""
    carried = [tensor for tensor in written if not tensor.generated]
    uses = Counter(origin for tensor in carried for origin in tensor.origins)
    dtypes = {tensor.name: tensor.dtype for tensor in read}
    if lost := [name for name in dtypes if name not in uses and name not in ledger.dropped]:
        raise Error(f"streamvit would lose {listing(lost)}. This is its bug: please report it.")

    def fate(tensor: Tensor) -> str:
        if len(tensor.origins) > 1:
            return "fused"
        if uses[tensor.origins[0]] > 1:
            return "split"
        return "unchanged" if tensor.origins == (tensor.name,) else "renamed"

    counts = Counter(map(fate, carried))
    counts["cast"] = sum(
        any(dtypes[origin] is not tensor.dtype for origin in tensor.origins) for tensor in written
    )
    return counts

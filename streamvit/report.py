"""What a conversion did, with every tensor accounted for."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamvit.errors import Error, listing
from streamvit.lazy.boxes import Shape
from streamvit.likeness import Likeness
from streamvit.pipeline.ledger import Ledger
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Fate:
    """What becomes of a tensor of the source."""

    name: str
    fate: str
    outputs: Sequence[str]
    reason: str | None  # For which it is dropped.


@dataclass(frozen=True)
class Origin:
    """Where a tensor of the output comes from."""

    name: str
    dtype: str
    shape: Shape
    origins: Sequence[str]
    file: str | None  # An empty tensor of Orbax has none.


@dataclass(frozen=True)
class Trace:
    sources: Sequence[Fate]
    outputs: Sequence[Origin]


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
    bytes_resumed: int = 0
    like: Likeness | None = None
    plan: Trace | None = None  # Only of a dry run.


def account(read: Sequence[Tensor], written: Sequence[Tensor], ledger: Ledger) -> Counter[str]:
    """Count the written tensors by their fate, once sure that no source tensor is lost."""
    carried = [tensor for tensor in written if not tensor.generated]
    uses = Counter(origin for tensor in carried for origin in tensor.origins)
    dtypes = {tensor.name: tensor.dtype for tensor in read}
    if lost := [name for name in dtypes if name not in uses and name not in ledger.dropped]:
        raise Error(f"streamvit would lose {listing(lost)}. This is its bug: please report it.")

    counts = Counter(_fate(tensor, uses) for tensor in carried)
    counts["cast"] = sum(
        any(dtypes[origin] is not tensor.dtype for origin in tensor.origins) for tensor in written
    )
    return counts


def _fate(tensor: Tensor, uses: Mapping[str, int]) -> str:
    if len(tensor.origins) > 1:
        return "fused"
    if uses[tensor.origins[0]] > 1:
        return "split"
    return "unchanged" if tensor.origins == (tensor.name,) else "renamed"


def trace(
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    dropped: Mapping[str, str],
    files: Mapping[str, str],
) -> Trace:
    """Follow every tensor forwards and backwards. `files` has the path of each that is written."""
    heirs = defaultdict(list)
    for tensor in written:
        for origin in () if tensor.generated else tensor.origins:
            heirs[origin].append(tensor)
    uses = {name: len(each) for name, each in heirs.items()}
    fates = [
        Fate(
            name,
            _fate(heirs[name][0], uses) if name in uses else "dropped",
            [heir.name for heir in heirs[name]],
            dropped.get(name),
        )
        for name in dict.fromkeys([*(tensor.name for tensor in read), *dropped])
    ]
    origins = [
        Origin(each.name, each.dtype, each.shape, each.origins, files.get(each.name))
        for each in written
    ]
    return Trace(fates, origins)

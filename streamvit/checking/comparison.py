"""What two sets of tensors differ in: names, shapes, dtypes and values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamvit.engine.budget import MemoryUse, choose_budget
from streamvit.engine.compare import Pair, compare
from streamvit.engine.progress import OnProgress
from streamvit.lazy.boxes import Shape
from streamvit.lazy.deviation import Deviation, Tolerance
from streamvit.likeness import hold_against
from streamvit.options import ResourceOptions
from streamvit.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class Difference:
    name: str
    origins: tuple[str, str]  # What each side calls it.
    values: int
    differing: int
    absolute_error: float
    relative_error: float
    nans: tuple[int, int]
    infinities: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`--json` prints these fields, and docs/checking.md explains them."""

    first: str
    second: str
    same: bool
    tensors_compared: int = 0
    only_in_first: Sequence[str] = ()
    only_in_second: Sequence[str] = ()
    shapes: Mapping[str, tuple[Shape, Shape]]
    dtypes: Mapping[str, tuple[str, str]]
    differences: Sequence[Difference] = ()  # The worst first.
    not_finite: Sequence[str] = ()
    faults: Sequence[str] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Side:
    label: str
    tensors: Sequence[Tensor]


def compare_sides(
    first: Side,
    second: Side,
    tolerance: Tolerance,
    resources: ResourceOptions,
    earlier: MemoryUse,
    on_progress: OnProgress,
) -> Comparison:
    """Tensors are paired by name. Two dtypes are no difference where the values agree."""
    likeness = hold_against(first.tensors, second.tensors)
    partners = {tensor.name: tensor for tensor in second.tensors}
    pairs = [
        (tensor, partners[tensor.name])
        for tensor in first.tensors
        if tensor.name in partners and tensor.name not in likeness.misshapen
    ]
    sides = zip(*pairs, strict=True)
    budget = choose_budget(resources.max_memory, resources.threads, earlier, *sides)
    findings = compare(pairs, tolerance, budget, on_progress)
    measured = list(zip(pairs, findings.deviations, strict=True))
    differences = [_difference(pair, each) for pair, each in measured if each.differing]
    return Comparison(
        first=first.label,
        second=second.label,
        same=likeness.holds and not (differences or findings.damage),
        tensors_compared=len(pairs),
        only_in_first=likeness.extra,
        only_in_second=likeness.missing,
        shapes=likeness.misshapen,
        dtypes={a.name: (a.dtype, b.dtype) for a, b in pairs if a.dtype is not b.dtype},
        differences=sorted(differences, key=_badness, reverse=True),
        not_finite=[pair[0].name for pair, each in measured if any(each.nans + each.infinities)],
        faults=findings.damage,
    )


def _difference(pair: Pair, deviation: Deviation) -> Difference:
    first, second = pair
    return Difference(
        name=first.name,
        origins=(first.origin, second.origin),
        values=first.nbytes // first.dtype.size,
        differing=deviation.differing,
        absolute_error=deviation.absolute,
        relative_error=deviation.relative,
        nans=deviation.nans,
        infinities=deviation.infinities,
    )


def _badness(difference: Difference) -> tuple[bool, float]:
    counts = (difference.nans, difference.infinities)
    return any(first != second for first, second in counts), difference.absolute_error

"""Hold one set of tensors against another, by names and shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamvit.errors import Error, listing
from streamvit.lazy.boxes import Shape
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Likeness:
    missing: Sequence[str]
    extra: Sequence[str]
    misshapen: Mapping[str, tuple[Shape, Shape]]  # As found, and as expected.

    @property
    def holds(self) -> bool:
        return not (self.missing or self.extra or self.misshapen)


def hold_against(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Likeness:
    ours = {tensor.name: tensor.shape for tensor in found}
    theirs = {tensor.name: tensor.shape for tensor in expected}
    return Likeness(
        missing=[name for name in theirs if name not in ours],
        extra=[name for name in ours if name not in theirs],
        misshapen={
            name: (shape, theirs[name])
            for name, shape in ours.items()
            if theirs.get(name, shape) != shape
        },
    )


def insist(likeness: Likeness, pattern: object) -> None:
    if likeness.holds:
        return
    faults = {"lack": likeness.missing, "add": likeness.extra}
    found = [f"{fault} {listing(names)}" for fault, names in faults.items() if names]
    found += [f"differ in the shape of {listing(likeness.misshapen)}"] * bool(likeness.misshapen)
    raise Error(
        f"Beside {pattern}, the output would {', and '.join(found)}. Add --dry-run to list them "
        "all, and check --target, --image-size and the other options."
    )

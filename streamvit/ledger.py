"""The ledger of one job: the fate of each tensor and side file, and every note and warning."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from streamvit.errors import Error, listing
from streamvit.tensor import Tensor


@dataclass(frozen=True)
class Fate:
    """What becomes of a tensor of the source."""

    name: str
    fate: str
    outputs: Sequence[str]
    reason: str | None  # For which it is dropped.


@dataclass(frozen=True)
class Ledger:
    read: list[Tensor] = field(default_factory=list)  # The source's weights.
    left_out: dict[str, str] = field(default_factory=dict)  # Its other tensors, with the reason.
    dropped: dict[str, str] = field(default_factory=dict)  # Of those read, with the reason.
    # Those of adapters, and scales. Each has become a part of the tensor of the source named here.
    merged: dict[str, str] = field(default_factory=dict)
    kept_unmapped: list[str] = field(default_factory=list)  # Written with no rule.
    written: list[Tensor] = field(default_factory=list)
    side_files: dict[str, str] = field(default_factory=dict)  # "copied", "rewritten", or why not.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # They are among the notes too.

    def note(self, *sentences: str) -> None:
        self.notes.extend(each for each in sentences if each not in self.notes)

    def warn(self, *sentences: str) -> None:
        """Note that the output may compute another function than the source."""
        self.note(*sentences)
        self.warnings.extend(each for each in sentences if each not in self.warnings)

    def refuse_warnings(self) -> None:
        if self.warnings:
            said = " ".join(self.warnings)
            raise Error(f"--strict stops at a warning. {said}", kind="warning")

    def drop(self, tensor: Tensor, reason: str) -> None:
        self.dropped.update(dict.fromkeys(tensor.origins, reason))

    def merge(self, parts: Iterable[Tensor], into: Tensor) -> None:
        self.merged.update({origin: into.origin for part in parts for origin in part.origins})

    def account(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """The last stage. It enters each tensor, and in the end makes sure that none is lost."""
        for tensor in tensors:
            self.written.append(tensor)
            yield tensor
        uses, unwritten = self._uses(), self.dropped.keys() | self.merged.keys()
        names = (tensor.name for tensor in self.read)
        if lost := listing(name for name in names if name not in uses and name not in unwritten):
            raise Error(
                f"streamvit would lose {lost}. This is its bug: please report it.", kind="internal"
            )

    @property
    def not_written(self) -> dict[str, str]:
        return self.left_out | self.dropped

    @property
    def generated(self) -> dict[str, str]:
        return {tensor.name: tensor.generated for tensor in self.written if tensor.generated}

    @property
    def changed(self) -> dict[str, str]:
        return {tensor.name: tensor.changed for tensor in self.written if tensor.changed}

    def counts(self) -> Counter[str]:
        """The written tensors by their fate, and under "cast" those whose dtype has changed."""
        uses, dtypes = self._uses(), {tensor.name: tensor.dtype for tensor in self.read}
        counts = Counter(_fate(tensor, uses) for tensor in self._carried())
        counts["cast"] = sum(
            any(dtypes[origin] is not tensor.dtype for origin in tensor.origins)
            for tensor in self.written
        )
        return counts

    def fates(self) -> Iterator[Fate]:
        """Follow every tensor of the source forwards."""
        uses, reasons, heirs = self._uses(), self.not_written, defaultdict(list)
        for tensor in self._carried():
            for origin in tensor.origins:
                heirs[origin].append(tensor)
        for name in dict.fromkeys([*(tensor.name for tensor in self.read), *reasons]):
            host = self.merged.get(name, name)
            if name in uses:
                fate = _fate(heirs[name][0], uses)
            else:
                fate = "merged" if host in uses else "dropped"
            yield Fate(name, fate, [heir.name for heir in heirs[host]], reasons.get(host))

    def _carried(self) -> Iterator[Tensor]:
        return (tensor for tensor in self.written if not tensor.generated)

    def _uses(self) -> Counter[str]:
        return Counter(origin for tensor in self._carried() for origin in tensor.origins)


def _fate(tensor: Tensor, uses: Mapping[str, int]) -> str:
    if len(tensor.origins) > 1:
        return "fused"
    if uses[tensor.origins[0]] > 1:
        return "split"
    return "unchanged" if tensor.origins == (tensor.name,) else "renamed"

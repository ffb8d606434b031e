"""The ledger of one job: the fate of each tensor, trait and side file, and all its remarks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import Literal

from streamvit.errors import Error, listing
from streamvit.tensor import Tensor

TraitKind = Literal["setting", "stop token", "chat template", "key"]


@dataclass(frozen=True)
class Trait:
    """A piece of the model that is no tensor, such as the stop token 2 or a GGUF's key."""

    kind: TraitKind
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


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
    # Those that a step adds to the model, each with whether it is generated from nothing.
    made: dict[str, bool] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)  # Of those read, with the reason.
    # Those of adapters, and scales. Each has become a part of the tensor of the source named here.
    merged: dict[str, str] = field(default_factory=dict)
    kept_unmapped: list[str] = field(default_factory=list)  # Written with no rule.
    written: list[Tensor] = field(default_factory=list)
    side_files: dict[str, str] = field(default_factory=dict)  # "copied", "rewritten", or why not.
    omitted: dict[Trait, str] = field(default_factory=dict)  # Each with the reason.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # They are among the notes too.
    doubts: dict[str, str] = field(default_factory=dict)  # Of those warnings, each with its name.

    def note(self, *sentences: str) -> None:
        self.notes.extend(each for each in sentences if each not in self.notes)

    def warn(self, *sentences: str) -> None:
        """Note something that the user must know, though the model is the same."""
        self.note(*sentences)
        self.warnings.extend(each for each in sentences if each not in self.warnings)

    def doubt(self, name: str, *sentences: str) -> None:
        """Note that the output is likely another model. Only `--accept name` lets a run go on."""
        self.warn(*sentences)
        self.doubts.update(dict.fromkeys(sentences, name))

    def take_remarks(self, other: "Ledger") -> None:
        """Enter another ledger's notes, warnings and doubts."""
        self.note(*other.notes)
        self.warn(*other.warnings)
        self.doubts.update(other.doubts)

    @contextmanager
    def citing_doubts(self) -> Iterator[None]:
        """Add the doubts so far to any refusal, since they may well be its cause."""
        try:
            yield
        except Error as error:
            error.args = (" ".join([str(error), *self.doubts]),)
            raise

    def insist(self, accepted: Collection[str], *, strict: bool) -> None:
        """Refuse the job for a doubt that is not accepted, and if `strict` for a warning."""
        if doubts := {text: name for text, name in self.doubts.items() if name not in accepted}:
            flags = " ".join(f"--accept {name}" for name in dict.fromkeys(doubts.values()))
            raise Error(f"{' '.join(doubts)} To go on all the same, add {flags}.", kind="doubt")
        idle = (name for name in accepted if name not in self.doubts.values())
        self.warn(
            *(f"--accept {name} does nothing, since there is no such doubt." for name in idle)
        )
        if strict and (said := " ".join(each for each in self.warnings if each not in self.doubts)):
            raise Error(f"--strict stops at a warning. {said}", kind="warning")

    def make(self, tensor: Tensor) -> Tensor:
        """Enter a tensor that a step adds. Like any other, it must be written or dropped."""
        origin = tensor.name if tensor.origins else f"{tensor.name} (generated)"
        self.made[origin] = not tensor.origins
        return replace(tensor, origins=(origin,))

    def drop(self, tensor: Tensor, reason: str) -> None:
        self.dropped.update(dict.fromkeys(tensor.origins, reason))

    def omit(self, kind: TraitKind, name: object, reason: str) -> None:
        """Enter a trait that the output lacks, or has with another value."""
        self.omitted[Trait(kind, str(name))] = reason

    def merge(self, tensors: Iterable[Tensor], into: Tensor) -> None:
        self.merged.update({origin: into.origin for tensor in tensors for origin in tensor.origins})

    def account(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """Enter each tensor as the last stage, and in the end make sure that none is lost."""
        met: set[str] = set()
        for tensor in tensors:
            if self.made and any(map(self.made.get, tensor.origins)):
                met.update(tensor.origins)
                origins = tuple(each for each in tensor.origins if not self.made.get(each))
                tensor = replace(tensor, origins=origins)
            self.written.append(tensor)
            yield tensor
        met.update(self._uses(), self.dropped, self.merged)
        names = chain((tensor.name for tensor in self.read), self.made)
        if lost := listing(name for name in names if name not in met):
            raise Error(
                f"streamvit would lose {lost}. This is its bug: please report it.", kind="internal"
            )

    @property
    def not_written(self) -> dict[str, str]:
        """The tensors of the source that the output lacks, each with the reason."""
        return self.left_out | {
            name: why for name, why in self.dropped.items() if name not in self.made
        }

    @property
    def generated(self) -> dict[str, str]:
        return {tensor.name: tensor.generated for tensor in self.written if tensor.generated}

    @property
    def changed(self) -> dict[str, str]:
        return {tensor.name: tensor.changed for tensor in self.written if tensor.changed}

    def counts(self) -> Counter[str]:
        """Count the written tensors by their fate, and under "cast" those with another dtype."""
        counts = Counter(map(partial(_fate, shared=self._shared()), self._carried()))
        # With 100,000 tensors, a table of them all would set the run's peak.
        usual = self.read[0].dtype if self.read else None
        dtypes = {tensor.name: tensor.dtype for tensor in self.read if tensor.dtype is not usual}
        counts["cast"] = sum(
            any(dtypes.get(origin, usual) is not tensor.dtype for origin in tensor.origins)
            for tensor in self.written
        )
        return counts

    def fates(self) -> Iterator[Fate]:
        """Follow every tensor of the source forwards."""
        uses, shared = set(self._uses()), self._shared()
        reasons, heirs = self.not_written, defaultdict(list)
        for tensor in self._carried():
            for origin in tensor.origins:
                heirs[origin].append(tensor)
        for name in dict.fromkeys([*(tensor.name for tensor in self.read), *reasons]):
            host = self.merged.get(name, name)
            if name in uses:
                fate = _fate(heirs[name][0], shared)
            else:
                fate = "merged" if host in uses else "dropped"
            yield Fate(
                name,
                fate,
                [heir.name for heir in heirs[host]],
                self.dropped.get(host) or reasons.get(host),
            )

    def _carried(self) -> Iterator[Tensor]:
        return (tensor for tensor in self.written if not tensor.generated)

    def _uses(self) -> Iterator[str]:
        return (origin for tensor in self._carried() for origin in tensor.origins)

    def _shared(self) -> set[str]:
        """Name the tensors of the source that several outputs come from."""
        return {name for name, following in pairwise(sorted(self._uses())) if name == following}


def _fate(tensor: Tensor, shared: Set[str]) -> str:
    if len(tensor.origins) > 1:
        return "fused"
    if tensor.origins[0] in shared:
        return "split"
    return "unchanged" if tensor.origins == (tensor.name,) else "renamed"

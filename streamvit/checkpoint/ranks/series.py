"""A series of files, one from each rank: that all are there, and that they belong together."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from streamvit.checkpoint import diagnosis
from streamvit.errors import DamagedError, NotFoundError, listing
from streamvit.formats import Entry, Format, torch
from streamvit.io.files import File
from streamvit.io.remote.paths import Location

JUST_THIS_PIECE = "To convert just one piece, name its file and give --key ."
NUMBER = r"([0-9]{1,6})"

_MOST_NAMED = 20


@dataclass(frozen=True)
class Whole:
    format: Format
    entries: Sequence[Entry]
    files: Sequence[Location]
    model_folder: Location | None  # With the config and the tokenizer.
    key: str | None = None  # Where the weights are, if that is known.


@dataclass(frozen=True)
class Series:
    """The files whose names differ in the rank's number alone."""

    folder: Location
    before: str
    after: str
    digits: int = 1

    def path(self, rank: int) -> Location:
        return self.folder / f"{self.before}{rank:0{self.digits}}{self.after}"

    def present(self) -> list[int]:
        pattern = re.compile(re.escape(self.before) + NUMBER + re.escape(self.after))
        names = [path.name for path in self.folder.iterdir()]
        if not names:  # A web server lists nothing.
            ranks = range(10**6)
            return [*range(next((n for n in ranks if not self.path(n).is_file()), 0))]
        found = filter(None, map(pattern.fullmatch, names))
        return sorted(int(each[1]) for each in found if self.path(int(each[1])).name == each[0])

    def paths(self, count: int) -> list[Location]:
        """List the files of exactly so many ranks, and refuse any that is missing or extra."""
        present = set(self.present())
        check_none_missing(self.folder, range(count), present, lambda rank: self.path(rank).name)
        if extra := listing(self.path(rank).name for rank in sorted(present) if rank >= count):
            raise DamagedError(
                f"The checkpoint in {self.folder} has {count} ranks, so {extra} must be from "
                "another run. Move that away."
            )
        return [self.path(rank) for rank in range(count)]


def check_none_missing(
    folder: Location, wanted: range, present: Collection[int], name: Callable[[int], str]
) -> None:
    missing = [*islice((name(each) for each in wanted if each not in present), _MOST_NAMED + 1)]
    if missing:
        raise NotFoundError(
            f"Ranks' files are missing from {folder}: {listing(missing, _MOST_NAMED)}. Gather the "
            "files of all ranks, from every node, in that folder."
        )


def check_alike(what: str, values: Mapping[Location, Hashable]) -> None:
    """Refuse the ranks whose value differs from most. None stands for one that is not known."""
    counts = Counter(value for value in values.values() if value is not None)
    if len(counts) > 1:
        [(usual, _)] = counts.most_common(1)
        odd = [path for path, value in values.items() if value not in (usual, None)]
        fellow = next(path for path, value in values.items() if value == usual)
        shown = f" ({values[odd[0]]}, against {usual})" if isinstance(usual, int) else ""
        raise DamagedError(
            f"In {fellow.parent}, {listing(path.name for path in odd)} and {fellow.name!r} differ "
            f"in {what}{shown}, so they are from different steps or runs. Copy the files of one "
            "checkpoint into a folder of their own."
        )


def unwrapped(name: str) -> str:
    """Take the level of torch's checkpoint_wrapper out of a name, as a state dict does."""
    return name.replace("_checkpoint_wrapped_module.", "")


def open_torch(path: Location) -> torch.Contents:
    diagnosis.check_present(path)
    file = File.at(path)
    if diagnosis.format_of(file) is not torch.FORMAT:
        raise file.damaged("it is named as a rank's file, and torch did not write it")
    return torch.open_contents(file)

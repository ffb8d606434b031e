"""The limits on what a file may claim. docs/formats.md lists them."""

from dataclasses import dataclass

from streamvit.errors import Error
from streamvit.sizes import MIB

MOST_HEADER_BYTES = 100_000_000  # As in the safetensors library.
MOST_ENTRIES = 500_000
MOST_NAME_BYTES = 1024
MOST_AXES = 32
MOST_DEPTH = 100
MOST_JSON_VALUES = 2_000_000  # In what is parsed whole.
# Over all the files of a checkpoint.
MOST_ENTRIES_IN_ALL = 2_000_000
MOST_CHUNKS_IN_ALL = 4_000_000
MOST_LETTERS_IN_ALL = 128 * MIB


def check_limit(source: object, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise Error(
            f"{source} is past a limit: it has {count:,} {what}, and streamvit reads {limit:,} at "
            "most. If it is not damaged, save it again within that limit."
        )


def check_depth(source: object, depth: int) -> None:
    check_limit(source, "levels of nesting or more", depth, MOST_DEPTH)


def check_name(source: object, name: str) -> None:
    try:
        check_limit(source, "bytes in a name", len(name.encode()), MOST_NAME_BYTES)
    except UnicodeEncodeError:
        raise Error(f"The name {name!r} in {source} is not valid Unicode. Rename it.") from None


@dataclass(slots=True)
class Tally:
    """A limit on a sum, for work that a file can ask for again and again in a few bytes."""

    source: object
    what: str
    limit: int
    count: int = 0

    def add(self, count: int) -> None:
        self.count += count
        if self.count > self.limit:
            check_limit(self.source, f"{self.what} or more", self.count, self.limit)

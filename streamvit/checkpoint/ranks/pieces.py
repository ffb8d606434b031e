"""Put one tensor together from the shares that its ranks hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from math import prod

from streamvit.checkpoint.ranks.series import check_alike
from streamvit.errors import DamagedError, Error
from streamvit.formats import Entry, Keys, Piece, Share
from streamvit.formats.common import headers
from streamvit.io import limits
from streamvit.io.files import File, FileBytes
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor import boxes
from streamvit.tensor.arrays import Array, Strided
from streamvit.tensor.boxes import Box, Shape
from streamvit.tensor.chunks import Chunk, assemble

# A tensor that cannot be read stops the run only if it is wanted. None for what is no tensor.
Held = Share | Error | None

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class Gathered:
    """What the ranks hold. Each file is added in turn, so that one pickle at most is in memory."""

    folder: Location
    ledger: Ledger
    held: dict[Keys, dict[Location, Held]] = field(default_factory=lambda: defaultdict(dict))
    _doubted: set[Location] = field(default_factory=set)

    def add(self, path: Location, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.held[entry.keys][path] = _held(entry)
        count = sum(map(len, self.held.values()))
        limits.check_limit(self.folder, "chunks or more", count, limits.MOST_CHUNKS_IN_ALL)

    def entries(self) -> Iterator[Entry]:
        for keys, held in self.held.items():
            yield Entry(keys, partial(self.join, keys) if any(held.values()) else None)

    def shares(self, keys: Keys) -> dict[Location, Share]:
        for share in self.held[keys].values():
            if isinstance(share, Error):
                raise share
        shares = {path: each for path, each in self.held[keys].items() if isinstance(each, Share)}
        kinds = {path: (each.dtype, each.shape) for path, each in shares.items()}
        check_alike(f"the dtype or shape of {'.'.join(keys)!r}", kinds)
        return shares

    def join(self, keys: Keys) -> Array:
        name, shares = ".".join(keys), self.shares(keys)
        path, first = next(iter(shares.items()))
        owned = [(path, piece) for path, share in shares.items() for piece in share.pieces]
        placed = _boxes([piece for _, piece in owned])
        shape = first.shape if first.shape is not None else _reach(placed or [])
        if 0 in shape:
            return headers.empty(File.at(path), first.dtype, shape)
        chunks: dict[Box, tuple[Location, Array]] = {}
        for box, (path, piece) in zip(placed or [], owned, strict=False):
            if all(box) and piece.array.dtype is first.dtype and len(box) == len(shape):
                first_path, taken = chunks.setdefault(box, (path, piece.array))
                if len({_crc(taken), _crc(piece.array)} - {None}) > 1:
                    self._remark_on_copies(name, first_path, path)
        whole = assemble(boxes.whole(shape), [Chunk(box, own[1]) for box, own in chunks.items()])
        if whole is None:
            raise DamagedError(
                f"The pieces of {name!r} in {self.folder} do not fit together into {list(shape)}. "
                "Check that the folder has each rank's own file, all from one run."
            )
        return whole

    def _remark_on_copies(self, name: str, first: Location, path: Location) -> None:
        """Doubt a rank whose copy of a piece differs from the `first`, unless that is usual."""
        if name.endswith(_STATISTICS):
            self.ledger.warn(
                f"Each rank in {self.folder} kept statistics of its own for its batch norms. "
                "The first rank's are taken, as torch takes them."
            )
        elif path not in self._doubted:
            self._doubted.add(path)
            self.ledger.doubt(
                "mixed-ranks",
                f"{path} has other values for {name!r} than {first.name}, so it may be from "
                "another step or run. Copy the files of one checkpoint into a folder of their own.",
            )


def _held(entry: Entry) -> Held:
    try:
        if entry.share:
            return entry.share()
        if entry.make_array is None:
            return None
        array = entry.make_array()
    except Error as error:
        return type(error)(*error.args, kind=error.kind)  # Its traceback would keep the pickle.
    return Share(array.dtype, array.shape, (Piece(array, (0,) * len(array.shape)),))


def _crc(array: Array) -> int | None:
    """Return the CRC-32 of an array's values, where the archive's directory tells it."""
    match array:
        case Strided(FileBytes(checksum=checksum), dtype, shape) if checksum:
            is_all = array.is_contiguous and checksum.size == prod(shape) * dtype.size
            return checksum.expected if is_all else None
    return None


def _boxes(pieces: Sequence[Piece]) -> list[Box] | None:
    """List each piece's box, which may be empty. None if the pieces disagree on the axes."""
    filled = [piece for piece in pieces if 0 not in piece.array.shape]
    forms = {(len(each.array.shape), len(each.corner), len(each.order)) for each in filled}
    if len(forms) > 1 or any(sorted(form[1:]) != [0, form[0]] for form in forms):
        return None
    starts = [_starts(filled, axis) for axis in range(len(filled[0].order) if filled else 0)]

    def box(piece: Piece) -> Box:
        if 0 in piece.array.shape:
            return boxes.whole(piece.array.shape)
        corner = piece.corner or [at[key] for at, key in zip(starts, piece.order, strict=True)]
        return boxes.at(corner, piece.array.shape)

    return list(map(box, pieces))


def _starts(pieces: Sequence[Piece], axis: int) -> Mapping[Shape, int]:
    """Find where each piece starts along an axis, which is where the one before it ends."""
    sizes = dict(sorted((piece.order[axis], piece.array.shape[axis]) for piece in pieces))
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def _reach(placed: Sequence[Box]) -> Shape:
    return tuple(max(indices.stop for indices in axis) for axis in zip(*placed, strict=False))

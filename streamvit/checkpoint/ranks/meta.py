"""Meta's consolidated.NN.pth. Each has every name, and only a name says how a tensor was cut."""

import re
from collections.abc import Sequence
from functools import partial

from streamvit.checkpoint import side_files
from streamvit.checkpoint.ranks import series
from streamvit.checkpoint.ranks.pieces import Gathered
from streamvit.checkpoint.ranks.series import JUST_THIS_PIECE, Series, Whole
from streamvit.checkpoint.weights import shape_of
from streamvit.errors import Error
from streamvit.formats import Entry, Keys, torch
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.tensor.arrays import Array, Joined

_NAME = re.compile(r"consolidated\.[0-9]{2}\.pth")
_BY_ROWS = re.compile(r"(layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13])|output)\.weight")
_BY_COLUMNS = re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_COPIED = re.compile(r"(layers\.\d+\.(attention|ffn)_)?norm\.weight|(.*\.)?rope\.freqs")
_QUERY = ("layers.0.attention.wq.weight",)


def join(folder: Location, names: Sequence[str], ledger: Ledger) -> Whole | None:
    named = next(filter(_NAME.fullmatch, names), None)
    if named is None:
        return None
    files, params = Series(folder, "consolidated.", ".pth", digits=2), folder / "params.json"
    stated = side_files.read(params) if params.is_file() else {}
    sizes = {key: value for key, value in stated.items() if type(value) is int and value > 0}
    ranks = _count_ranks(folder / named, sizes) or max(files.present(), default=0) + 1
    paths = files.paths(ranks)
    if ranks == 1:
        return None
    gathered, listed = Gathered(folder, ledger), {}
    for path in paths:
        entries = series.open_torch(path).entries()
        gathered.add(path, entries)
        listed[path] = frozenset(entry.keys for entry in entries)
    series.check_alike("their tensors' names", listed)
    ledger.note(f"Joined the pieces of {ranks} ranks.")
    entries = [
        Entry(entry.keys, entry.make_array and partial(_joined, gathered, sizes, entry.keys))
        for entry in gathered.entries()
    ]
    return Whole(torch.FORMAT, entries, paths, folder)


def _count_ranks(path: Location, sizes: dict[str, int]) -> int | None:
    """Count the ranks from one's share of the heads, since no file states their number."""
    for entry in series.open_torch(path).entries():
        if entry.keys == _QUERY and len(shape := shape_of(entry) or ()) == 2:
            rows, width = shape
            whole = sizes.get("n_heads", 0) * sizes.get("head_dim", 0) or width
            return whole // rows if rows and whole % rows == 0 else None
    return None


def _joined(gathered: Gathered, sizes: dict[str, int], keys: Keys) -> Array:
    name = ".".join(keys)
    if _COPIED.fullmatch(name):
        return gathered.join(keys)
    pieces = [piece.array for share in gathered.shares(keys).values() for piece in share.pieces]
    axis = _axis(gathered, name, pieces[0]) if pieces and len(pieces[0].shape) == 2 else None
    if axis is None:
        raise Error(
            f"{gathered.folder} holds a model that is divided among several ranks, and streamvit "
            f"does not know along which axis {name!r} was cut: it joins Llama's own tensors. "
            f"{JUST_THIS_PIECE}"
        )
    if name.endswith(("wk.weight", "wv.weight")):
        # With more ranks than heads of keys and values, neighbours have copies of one head.
        head = sizes.get("head_dim") or sizes.get("dim", 0) // sizes.get("n_heads", 1)
        copies, rest = divmod(len(pieces), sizes.get("n_kv_heads", len(pieces)))
        if copies > 1 and not rest and pieces[0].shape[0] == head:
            pieces = pieces[::copies]
    return Joined(tuple(pieces), axis)


def _axis(gathered: Gathered, name: str, piece: Array) -> int | None:
    if name == "tok_embeddings.weight" and ("norm.weight",) in gathered.held:
        # Llama 1 and 2 cut it by columns, and Llama 3 by rows.
        return 0 if piece.shape[1:] == gathered.join(("norm.weight",)).shape else 1
    return 0 if _BY_ROWS.fullmatch(name) else 1 if _BY_COLUMNS.fullmatch(name) else None

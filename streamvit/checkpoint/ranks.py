"""Refuse one rank's piece of a model, which would otherwise pass for the whole."""

import re
from collections.abc import Collection, Sequence

from streamvit.errors import Error
from streamvit.formats import Entry
from streamvit.io.remote.paths import Location
from streamvit.tensor import Tensor

_ZERO = (
    "a checkpoint of DeepSpeed's ZeRO, whose weights lie in pieces in the files of all its ranks. "
    "streamvit does not join those yet: run the zero_to_fp32.py that DeepSpeed saved with it"
)
_PARALLEL = "a model that is divided among several ranks. streamvit does not join those yet"
_META = f"{_PARALLEL}: use transformers' convert_llama_weights_to_hf.py"
# The file that shows that there is more than one piece, by the names of the pieces.
_SECOND_PIECES = {
    r"consolidated\.\d\d\.pth": ("consolidated.01.pth", _META),
    r"mp_rank_\d\d_model_states\.pt": ("mp_rank_01_model_states.pt", _PARALLEL),
}
_ZERO_FILE = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt")


def check_folder(folder: Location, names: Collection[str]) -> None:
    for name in names:
        if _ZERO_FILE.fullmatch(name):
            raise Error(f"{folder} is {_ZERO}.")
        if what := _divided(folder / name):
            raise Error(f"{folder} holds {what}.")


def check_whole(path: Location, entries: Sequence[Entry], weights: Sequence[Tensor]) -> None:
    tops = {entry.keys[0] for entry in entries if entry.keys}
    is_hollow = "param_shapes" in tops and any(tensor.shape == (0,) for tensor in weights)
    if what := _ZERO if is_hollow else _divided(path):
        raise Error(f"{path} is one piece of {what}. To convert just this piece, give --key .")


def _divided(path: Location) -> str | None:
    for pattern, (second, what) in _SECOND_PIECES.items():
        if re.fullmatch(pattern, path.name) and (path.parent / second).exists():
            return what
    return None

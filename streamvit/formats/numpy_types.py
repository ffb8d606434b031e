"""NumPy's spellings of a dtype, such as "<f4", which .npy, pickle and zarr all use."""

import re

from streamvit.dtypes import BY_NAME, DType
from streamvit.formats import headers
from streamvit.formats.base import TextArrayError
from streamvit.lazy.files import File

# The byte order, the kind's initial and the size.
CODES = {
    dtype: f"{'|' if dtype.size == 1 else '<'}{dtype[0]}{dtype.size}"
    for dtype in DType
    if dtype.is_in_numpy
}

# NumPy stores bfloat16 as two bytes of no type, and JAX's loaders read those as bfloat16.
_DTYPES = {code[1:]: dtype for dtype, code in CODES.items()} | BY_NAME | {"V2": DType.BFLOAT16}


def parse(file: File, name: str, spelling: object) -> tuple[DType, bool]:
    """The dtype for a code or a name, and whether it is stored big-endian."""
    if isinstance(spelling, str) and re.fullmatch(r"[<>|][US]\d+", spelling):
        raise TextArrayError(f"{name!r} in {file} holds text, where numbers are expected.")
    if not (isinstance(spelling, str) and spelling.lstrip("<>|=") in _DTYPES):
        raise headers.unknown_dtype(file, name, spelling)
    return _DTYPES[spelling.lstrip("<>|=")], spelling.startswith(">")

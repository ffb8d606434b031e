"""llama.cpp's own library, whose search for the K-quants' scales is too intricate to repeat."""

import ctypes
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from streamvit.errors import UsageError
from streamvit.io.workspace import Buffer
from streamvit.tensor.ggml import BlockType

HOW_TO_INSTALL = (
    "Install llama.cpp, as with `conda install -c conda-forge llama.cpp` or `brew install "
    "llama.cpp`, so that llama-quantize is on the PATH. Or name its libggml-base with --ggml."
)


class _Start(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("idle", ctypes.c_bool))


@dataclass(frozen=True)
class Library:
    path: Path

    def quantise(self, blocks: Buffer, type: BlockType) -> Buffer:
        """From contiguous float32, a block to a row. Other threads run meanwhile."""
        out = np.empty((len(blocks), type.size), np.uint8)
        _load(self.path)(type.number, blocks.ctypes.data, out.ctypes.data, 0, 1, blocks.size, None)
        return out


def find_library(named: Path | None) -> Library | None:
    """`named` is the library, or a folder of llama.cpp's. Otherwise the PATH is searched."""
    program = shutil.which("llama-quantize")
    folder = named or (Path(program).resolve().parent if program else None)
    if folder is None:
        return None
    places = (folder / each for each in (".", "lib", "../lib", "../lib64", "bin", "build/bin"))
    patterns = ("libggml-base.so*", "libggml-base*.dylib")
    found = (path for place in places for each in patterns for path in sorted(place.glob(each)))
    if path := folder if folder.is_file() else next(found, None):
        _load(path.absolute())
        return Library(path.absolute())
    if named:
        raise UsageError(f"--ggml names {named}, which has no libggml-base. {HOW_TO_INSTALL}")
    return None


@cache
def _load(path: Path) -> Any:
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    try:
        library = ctypes.CDLL(str(path))
        start, end, quantise = library.ggml_init, library.ggml_free, library.ggml_quantize_chunk
    except (OSError, AttributeError) as error:
        raise UsageError(f"Cannot load {path} as ggml ({error}). {HOW_TO_INSTALL}") from None
    start.argtypes, start.restype, end.argtypes = [_Start], pointer, [pointer]
    end(start(_Start(0, None, True)))  # Older versions fill their table of float16 here.
    quantise.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    return quantise

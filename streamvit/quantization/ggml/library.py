"""llama.cpp's own library, whose search for the K-quants' scales is too intricate to repeat."""

import ctypes
import hashlib
import shutil
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from streamvit.errors import UsageError
from streamvit.io.workspace import Buffer
from streamvit.tensor.block_types import BlockType

_HOW_TO_INSTALL = (
    "Install llama.cpp, as with `conda install -c conda-forge llama.cpp` or `brew install "
    "llama.cpp`, so that llama-quantize is on the PATH. Or name its libggml-base with --ggml."
)
_HOW_TO_NAME = "Give --ggml a libggml-base for this machine, or the folder that has it."
_PROGRAM = "llama-quantize"
_NAMES = ("libggml-base.so*", "libggml-base*.dylib")
# From a folder of programs, a prefix or a clone. Debian has a folder for each processor.
_PLACES = ("", "lib/", "../lib/", "../lib64/", "../lib/*-linux-gnu/", "bin/", "build/bin/")


class _Start(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("idle", ctypes.c_bool))


@dataclass(frozen=True)
class Library:
    path: Path = field(metadata={"digested": False})
    build: str  # A digest of its file. Two versions may give different blocks for the same values.

    def quantize(self, blocks: Buffer, type: BlockType) -> Buffer:
        """Quantize contiguous float32, a block to a row. Other threads run meanwhile."""
        quantize, build = _load(self.path)
        if build != self.build:
            raise UsageError(
                f"A worker has another {self.path} than the one that the run began with. Install "
                "the same llama.cpp on all of them, and start them anew."
            )
        out = np.empty((len(blocks), type.size), np.uint8)
        quantize(type.number, blocks.ctypes.data, out.ctypes.data, 0, 1, blocks.size, None)
        return out


def find_library(named: Path | None) -> Library | None:
    """Find the library that `named` is or leads to, or else that of llama-quantize on the PATH."""
    if named:
        path = named if named.is_file() else _library_near(named, named.resolve())
        if path is None:
            raise UsageError(f"--ggml names {named}, which has no libggml-base. {_HOW_TO_NAME}")
    elif program := shutil.which(_PROGRAM):
        # The program's own library comes before one in the prefix that links to it.
        path = _library_near(Path(program).resolve().parent, Path(program).parent)
    else:
        path = None
    return Library(path.absolute(), _load(path.absolute())[1]) if path else None


def how_to_get() -> str:
    """Say what to do where no library was found. llama.cpp may well be installed."""
    if program := shutil.which(_PROGRAM):
        return f"There is none near {program}, which may be a static build. {_HOW_TO_NAME}"
    return _HOW_TO_INSTALL


def _library_near(*folders: Path) -> Path | None:
    # Homebrew has ggml as a formula of its own, apart from llama.cpp's in the Cellar.
    cellars = [each for folder in folders for each in folder.parents if each.name == "Cellar"]
    homes = [*folders, *(cellar.parent / "opt/ggml" for cellar in cellars)]
    patterns = [f"{place}{name}" for place in _PLACES for name in _NAMES]
    return next(
        (path for home in homes for each in patterns for path in sorted(home.glob(each))), None
    )


@cache
def _load(path: Path) -> tuple[Any, str]:
    """Load the quantizer, with its build. A process keeps both, whatever becomes of the file."""
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    try:
        library = ctypes.CDLL(str(path))
        start, end, quantize = library.ggml_init, library.ggml_free, library.ggml_quantize_chunk
        with path.open("rb") as file:
            build = hashlib.file_digest(file, "blake2b").hexdigest()
    except (OSError, AttributeError) as error:
        raise UsageError(f"Cannot load {path} as ggml ({error}). {_HOW_TO_NAME}") from None
    start.argtypes, start.restype, end.argtypes = [_Start], pointer, [pointer]
    end(start(_Start(0, None, True)))  # Older versions fill their table of float16 here.
    quantize.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    return quantize, build

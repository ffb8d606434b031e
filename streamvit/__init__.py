"""Convert, merge and quantize checkpoints of vision and language models, in little memory.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from streamvit.errors import Error

__version__ = "0.2.0"
__all__ = [
    "Checkpoint",
    "Error",
    "LoadReport",
    "Report",
    "Tensor",
    "convert",
    "load_into",
    "open",
    "stream",
]

if TYPE_CHECKING:
    from streamvit.api import Checkpoint, convert, load_into, open, stream
    from streamvit.jobs.load import LoadReport
    from streamvit.jobs.report import Report
    from streamvit.tensor import Tensor
else:
    # Loaded on first use: the command line has settings to make before NumPy is imported.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(import_module("streamvit.api"), name)
        raise AttributeError(f"module 'streamvit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

"""NumPy, imported at its first use: that would be a fifth of the time of an `inspect`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

__all__ = ["Buffer", "np"]

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Buffer: TypeAlias = NDArray[Any]
else:

    class _NumPy:
        def __getattr__(self, name: str) -> Any:
            vars(self)[name] = getattr(import_module("numpy"), name)
            return vars(self)[name]

    np, Buffer = _NumPy(), Any

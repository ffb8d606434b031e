"""The optional dependencies, each imported by the code that needs it."""

from importlib import import_module
from typing import Any

from streamvit.errors import Error


def require(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"{needed_by} needs the {extra} extra ({error}). In a clone of streamvit, run: "
            f"pip install '.[{extra}]'"
        ) from None

"""Which tests need a framework, told without importing one, which takes seconds."""

import ast
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_FRAMEWORKS = {"flax", "jax", "mindspore", "mlx", "orbax", "peft", "torch", "transformers"}


@cache
def imports_a_framework(path):
    """Whether importing this file imports one, itself or through another file of the tests."""
    for name in _imported(path):
        ours = _ROOT / f"{name.replace('.', '/')}.py"
        if name.partition(".")[0] in _FRAMEWORKS:
            return True
        if not name.startswith("streamvit") and ours.exists() and imports_a_framework(ours):
            return True
    return False


def _imported(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{each.name}" for each in node.names)

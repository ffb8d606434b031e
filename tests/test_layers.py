"""Imports run one way, and what a module imports counts with all that those import in turn."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "streamvit").rglob("*.py")
}
LAYERS = [
    *("errors", "sizes", "io", "tensor", "ledger", "formats", "engine", "models", "dialects"),
    *("checkpoint", "tokenizer", "quantization", "options", "output", "targets", "steps"),
    *("jobs", "batch", "api", "cli", "__main__"),
]


@cache
def imported_by(module):
    """Our modules by their full names, and other libraries by their first."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, module
            members = (f"{node.module}.{each.name}" for each in node.names)
            names |= {member if member in MODULES else node.module for member in members}
    # The package itself gives `__version__`, and loads the rest only on first use.
    return {name if name in MODULES else name.partition(".")[0] for name in names} - {"streamvit"}


def reached_from(layer):
    """The layers and the libraries."""
    waiting = [name for name in MODULES if name.split(".")[1:2] == [layer]]
    assert waiting, layer
    seen = set(waiting)
    while waiting:
        fresh = imported_by(waiting.pop()) - seen
        seen |= fresh
        waiting += fresh & MODULES.keys()
    return {name.split(".")[1] if name in MODULES else name for name in seen}


def test_every_module_is_in_a_layer():
    assert {name.split(".")[1] for name in MODULES if "." in name} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_reaches_a_later_one(layer):
    assert not reached_from(layer) & set(LAYERS[LAYERS.index(layer) + 1 :])


@pytest.mark.parametrize(
    ("layer", "strangers"),
    [
        ("engine", {"checkpoint", "models", "dialects"}),
        ("models", {"formats", "checkpoint"}),
        ("dialects", {"formats", "checkpoint"}),
        *((layer, {"typer", "click", "rich"}) for layer in LAYERS[:-2]),
    ],
)
def test_what_a_layer_must_not_know(layer, strangers):
    assert not reached_from(layer) & strangers


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: imported_by(name) & MODULES.keys() for name in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_python_functions_load_no_command_line():
    code = "import sys, streamvit; streamvit.convert; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "streamvit.jobs.convert" in loaded
    assert not {"typer", "click", "rich", "streamvit.cli"} & set(loaded)

"""Imports run one way, and what a module imports counts with all that those import in turn."""

import ast
import re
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


# The only modules outside a feature's own that may import it, since each lists all of a kind.
FEATURES = {
    "streamvit.targets.gguf": {"streamvit.targets.registry"},
    "streamvit.targets.mlx": {"streamvit.targets.registry"},
    "streamvit.steps.llava": {"streamvit.steps.order"},
    "streamvit.dialects.configs.llava_original": {"streamvit.dialects.configs.registry"},
    # These tell the format of a source, and not that of an output.
    "streamvit.formats.gguf.FORMAT": {
        *("streamvit.formats.registry", "streamvit.checkpoint.source"),
        "streamvit.checkpoint.folders",
    },
}
NAME_OF_A_FEATURE = re.compile(r"\.?(?i:gguf|mlx|llama\.cpp)|llava(-original)?|(model\.)?mm_\w+\.?")


def general_modules():
    """Those whose names say that they are neither for GGUF, nor for MLX, nor for LLaVA."""
    own = "gguf|ggml|mlx|llava"
    own += r"|quantization\.(registry|settings)"  # These know "mlx" as a source's quant_method.
    return [name for name in MODULES if not re.search(own, name)]


def dotted_names_in(source):
    """What the code imports, and the attributes of those that it uses, by their full names."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    known = {n.asname or n.name: f"{node.module}.{n.name}" for node in imports for n in node.names}
    uses = (node for node in nodes if isinstance(node, ast.Attribute))
    owned = ((known.get(getattr(node.value, "id", None)), node.attr) for node in uses)
    return {*known.values(), *(f"{owner}.{name}" for owner, name in owned if owner)}


def questions_in(module, source):
    """Each way in which the code could tell that it has to do with one of the features."""
    for name in sorted(dotted_names_in(source)):
        for feature, listers in FEATURES.items():
            if f"{name}.".startswith(f"{feature}.") and module not in listers:
                yield name
    for node in ast.walk(ast.parse(source)):
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_text and NAME_OF_A_FEATURE.fullmatch(node.value):
            yield node.value


def test_no_general_code_asks_for_gguf_mlx_or_llava():
    found = {name: [*questions_in(name, MODULES[name].read_text())] for name in general_modules()}
    assert not {name: questions for name, questions in found.items() if questions}


@pytest.mark.parametrize(
    "source",
    [
        "options.is_for('gguf')",
        "target.runtime == 'MLX'",
        "path.suffix == '.gguf'",
        "'mm_vision_tower' in config",
        "from streamvit.formats import gguf\noutput.format is gguf.FORMAT",
        "from streamvit.targets import mlx",
        "from streamvit.dialects.configs.llava_original import recognise",
    ],
)
def test_such_a_question_would_be_found(source):
    assert [*questions_in("streamvit.jobs.convert", source)]


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: imported_by(name) & MODULES.keys() for name in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_python_functions_load_no_command_line():
    code = "import sys, streamvit; streamvit.convert; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "streamvit.jobs.convert" in loaded
    assert not {"typer", "click", "rich", "streamvit.cli"} & set(loaded)

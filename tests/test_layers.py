"""Imports run one way."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "streamvit"


def imports():
    """Of each part of the package: its other parts, and libraries."""
    found = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = ((prefix + each.name).removeprefix("streamvit.") for each in node.names)
                found[part] |= {name.partition(".")[0] for name in names} - {part}
    return found


def test_no_part_imports_one_that_imports_it():
    order = list(TopologicalSorter(imports()).static_order())
    layers = ["remote", "lazy", "formats", "dialects", "pipeline", "conversion", "batch", "cli"]
    assert sorted(layers, key=order.index) == layers


def test_what_each_part_must_not_know():
    found = imports()
    assert {part for part in found if found[part] & {"click", "rich"}} == {"cli"}
    assert not (found["engine"] | found["formats"]) & {"dialects", "pipeline"}
    assert not found["dialects"] & {"formats", "engine"}

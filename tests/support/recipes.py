"""The manual's recipes, and a checkpoint for the one that defines a family."""

import re
from pathlib import Path

import numpy as np

from tests.support.checkpoints import filled

MANUAL = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
EXAMPLES = dict(re.findall(r"```toml\n# (\S+)\n(.*?)```", MANUAL, re.S))


def recipe(text, name="mine.toml"):
    Path(name).write_text(text)
    return name


def example(name):
    return recipe(EXAMPLES[name], name)


def mixture():
    """Two blocks of 11 experts. The values are eighths, so that adding 1 rounds nothing."""
    block = {"norm": (4,), "router": (11, 4)}
    for e in range(11):
        block |= {f"experts.{e}.w1": (6, 4), f"experts.{e}.w3": (6, 4), f"experts.{e}.w2": (4, 6)}
    shapes = {f"layers.{i}.{name}.weight": block[name] for i in (0, 1) for name in block}
    return {name: np.round(values * 8) / 8 + 0.0 for name, values in filled(shapes).items()}

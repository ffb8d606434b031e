"""The options of the commands, each with its help, in the groups that commands share."""

from collections.abc import Sequence
from typing import Any

from click import Option

Flags = Sequence[Option]


def _value(names: str, metavar: str, help: str, **details: Any) -> Option:
    """After the flag, `names` may have its keyword in Python, where that is spelled otherwise."""
    return Option(names.split(), metavar=metavar, help=help, **details)


def _switch(names: str, help: str) -> Option:
    return Option(names.split(), is_flag=True, help=help)


def _repeatable(names: str, metavar: str, help: str) -> Option:
    return _value(names, metavar, f"{help} Repeatable.", multiple=True)


KEY = _value("--key", "PATH", "Which weights of a training checkpoint; . for all.")
RECIPE = _value("--recipe", "FILE", "A dialect file of your own.")
MAX_MEMORY = _value("--max-memory", "SIZE", "A ceiling on peak memory, such as 80MiB.")
JSON = _switch("--json as_json", "Print the result as JSON.")
QUIET = _switch("--quiet", "Show no progress or summary.")

CONVERSION: Flags = [
    _value("--target", "NAME", "The dialect to write. Left out, names are unchanged."),
    _value("--source source_dialect", "NAME", "The source's dialect, if its names leave it open."),
    _value("--format", "NAME", "The format to write, whatever the suffix."),
    _value("--dtype", "TYPE", "Cast floats to float32, float16 or bfloat16."),
    KEY,
    RECIPE,
    _repeatable("--rename", "OLD=NEW", "Edit the source's names."),
    _repeatable("--only", "GLOB", "Take only these tensors."),
    _repeatable("--drop", "GLOB", "Leave these tensors out."),
    _value("--unmapped", "error|keep|drop", "For tensors without a rule.", default="error"),
    _value("--heads", "N", "Attention heads; by part, vision=12,text=8."),
    _value("--image-size", "N|HxW", "Resize the position embeddings."),
    _value("--grid", "HxW", "The source's patches, if they are no square."),
    _value("--resize", "METHOD", "By default the target's own method."),
    _value("--frames", "N", "Resize or generate temporal weights.", type=int),
    _value("--inflate", "METHOD", "For more frames: bilinear (default), nearest, zeros."),
    _switch("--global-pool", "For a model that averages its patch tokens."),
    _repeatable("--set", "KEY=VALUE", "A setting that `targets` lists."),
    _value("--pipeline", "3,3|auto:2", "One shard for each stage, by its blocks."),
    _value("--max-shard-size", "SIZE", "For a folder. 5GB by default."),
]
WRITING: Flags = [
    _value("--device", "cpu|cuda[:N]", "Where casts and transposes run."),
    _value("--like", "CHECKPOINT", "The output must have these names and shapes."),
    _switch("--dry-run", "Show the plan, and write nothing."),
    _switch("--overwrite", "Replace an older output."),
]
RESOURCES: Flags = [
    MAX_MEMORY,
    _value("--threads", "N", "By default one a processor, up to 4.", type=int),
]
DIFFERENCE: Flags = [
    _value("--atol", "X", "The absolute error that is no difference.", default=0.0),
    _value("--rtol", "X", "The same, as a share of B's value. The two add up.", default=0.0),
    _repeatable("--key", "PATH", "Which weights: once for both, or A's and then B's."),
    RECIPE,
]
BATCH: Flags = [
    _value("--cluster address", "ADDRESS|local", "Run the jobs on Dask."),
    MAX_MEMORY,
    _switch("--dry-run", "Plan every job, and write nothing."),
]

"""The options of the commands, each with its help, in the groups that commands share."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import typer

Command = TypeVar("Command", bound=Callable[..., None])


@dataclass(frozen=True)
class Flag:
    name: str
    metavar: str | None
    help: str
    kind: Any = str | None
    default: object = None


def _switch(name: str, help: str) -> Flag:
    return Flag(name, None, help, bool, False)


def _repeatable(name: str, metavar: str, help: str) -> Flag:
    return Flag(name, metavar, f"{help} Repeatable.", list[str] | None)


# Each under its keyword in Python.
KEY = {"key": Flag("--key", "PATH", "Which weights of a training checkpoint; . for all.")}
RECIPE = {"recipe": Flag("--recipe", "FILE", "A dialect file of your own.")}
CONVERSION = {
    "target": Flag("--target", "NAME", "The dialect to write. Left out, names are unchanged."),
    "source_dialect": Flag("--source", "NAME", "The source's dialect, if its names leave it open."),
    "format": Flag("--format", "NAME", "The format to write, whatever the suffix."),
    "dtype": Flag("--dtype", "TYPE", "Cast floats to float32, float16 or bfloat16."),
    **KEY,
    **RECIPE,
    "rename": _repeatable("--rename", "OLD=NEW", "Edit the source's names."),
    "only": _repeatable("--only", "GLOB", "Take only these tensors."),
    "drop": _repeatable("--drop", "GLOB", "Leave these tensors out."),
    "unmapped": Flag("--unmapped", "error|keep|drop", "For tensors without a rule.", str, "error"),
    "heads": Flag("--heads", "N", "Attention heads; by part, vision=12,text=8."),
    "image_size": Flag("--image-size", "N|HxW", "Resize the position embeddings."),
    "grid": Flag("--grid", "HxW", "The source's patches, if they are no square."),
    "resize": Flag("--resize", "METHOD", "By default the target's own method."),
    "frames": Flag("--frames", "N", "Resize or generate temporal weights.", int | None),
    "inflate": Flag("--inflate", "METHOD", "For more frames: bilinear (default), nearest, zeros."),
    "global_pool": _switch("--global-pool", "For a model that averages its patch tokens."),
    "set": _repeatable("--set", "KEY=VALUE", "A setting that `targets` lists."),
    "pipeline": Flag("--pipeline", "3,3|auto:2", "One shard for each stage, by its blocks."),
    "max_shard_size": Flag("--max-shard-size", "SIZE", "For a folder. 5GB by default."),
}
WRITING = {
    "device": Flag("--device", "cpu|cuda[:N]", "Where casts and transposes run."),
    "like": Flag("--like", "CHECKPOINT", "The output must have these names and shapes."),
    "dry_run": _switch("--dry-run", "Show the plan, and write nothing."),
    "overwrite": _switch("--overwrite", "Replace an older output."),
}
RESOURCES = {
    "max_memory": Flag("--max-memory", "SIZE", "A ceiling on peak memory, such as 80MiB."),
    "threads": Flag("--threads", "N", "By default one a processor, up to 4.", int | None),
}
DIFFERENCE = {
    "key": _repeatable("--key", "PATH", "Which weights: once for both, or A's and then B's."),
    "atol": Flag("--atol", "X", "The absolute error that is no difference.", float, 0.0),
    "rtol": Flag("--rtol", "X", "The same, as a share of B's value. The two add up.", float, 0.0),
}
BATCH = {
    "address": Flag("--cluster", "ADDRESS|local", "Run the jobs on Dask."),
    "max_memory": RESOURCES["max_memory"],
    "dry_run": _switch("--dry-run", "Plan every job, and write nothing."),
}
JSON = {"as_json": _switch("--json", "Print the result as JSON.")}
QUIET = {"quiet": _switch("--quiet", "Show no progress or summary.")}


def taking(*groups: Mapping[str, Flag]) -> Callable[[Command], Command]:
    """Give a command these options. typer reads them from its signature."""

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters.values()
        arguments = [each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
        options = [_parameter(*item) for group in groups for item in group.items()]
        vars(command)["__signature__"] = inspect.Signature([*arguments, *options])
        command.__annotations__ = {each.name: each.annotation for each in [*arguments, *options]}
        return command

    return decorate


def _parameter(keyword: str, flag: Flag) -> inspect.Parameter:
    option = typer.Option(flag.name, metavar=flag.metavar, help=flag.help)
    kind = inspect.Parameter.KEYWORD_ONLY
    annotation = Annotated[flag.kind, option]  # type: ignore[name-defined]
    return inspect.Parameter(keyword, kind, default=flag.default, annotation=annotation)

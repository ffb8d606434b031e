"""Find the target of a dialect, or the one that an output's format implies."""

from dataclasses import replace

from streamvit.dialects.catalogue import Dialect, built_in
from streamvit.errors import UsageError, choose
from streamvit.formats import Format
from streamvit.formats.registry import format_by_suffix
from streamvit.options import Options
from streamvit.options.values import parse_output
from streamvit.output import Output
from streamvit.targets import Target, gguf, mlx, plain

TARGETS = {each.runtime.lower(): each for each in (gguf.TARGET, mlx.TARGET)}


def target_of(dialect: Dialect | None) -> Target:
    """Choose by the dialect's `runtime`, which a recipe inherits from the one that it extends."""
    if not (dialect and dialect.runtime):
        return plain.TARGET
    return TARGETS[choose("runtime", dialect.runtime, TARGETS)]


def target_in(format: Format | None) -> Target | None:
    """Find the target whose own format this is."""
    return next((each for each in TARGETS.values() if format and each.format is format), None)


def output_and_target(given: str, options: Options) -> tuple[Output, Options]:
    """Tell from its name what the output is, and give the options the target that it implies."""
    owner = target_in(options.format or format_by_suffix(parse_output(given)))
    if owner:
        options = options.implying(_dialect_of(owner))
    elif (own := options.target) and target_of(own).format and own.name not in built_in():
        # In another format than its runtime's, a recipe gives the names and layouts alone.
        options = replace(options, target=replace(own, runtime=""))
    output = (owner or target_of(options.target)).choose_output(given, options)
    return output, replace(options, to_folder=output.has_shards)


def _dialect_of(target: Target) -> str:
    """Name the built-in dialect that is for this target."""
    return next(name for name, each in built_in().items() if each.runtime == target.runtime)


def check_quantize(options: Options) -> None:
    """Refuse a scheme that the target does not have."""
    if options.quantize and options.quantize not in target_of(options.target).schemes:
        owner = next(each for each in TARGETS.values() if options.quantize in each.schemes)
        offers = (f"{each.runtime} has {', '.join(each.schemes)}" for each in TARGETS.values())
        raise UsageError(
            f"--quantize {options.quantize} is for --target {_dialect_of(owner)}. "
            f"{', and '.join(offers)}."
        )

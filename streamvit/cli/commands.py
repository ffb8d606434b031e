"""The commands. The options of a conversion come from `options/`."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from streamvit import __version__
from streamvit.batch.run import run_batch
from streamvit.cli import results
from streamvit.cli.printing import exit_statuses, flushing, log, print_error
from streamvit.cli.progress import BatchDisplay, showing_progress
from streamvit.cli.screens import screen
from streamvit.engine.sinks.comparison import Tolerance
from streamvit.errors import explaining
from streamvit.jobs import convert, diff, inspect, verify
from streamvit.jobs.list_targets import list_targets
from streamvit.options import OPTIONS, Options, OutputOptions, names_of, parse_options
from streamvit.options.values import parse_path, parse_tolerance
from streamvit.output.conversion import Conversion

Result = TypeVar("Result")
Body = Callable[..., None]

app = typer.Typer(
    help="Convert, merge and quantize checkpoints of vision and language models, in little memory.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # An argument that an error quotes must stay text.
)

# Paths are taken as text, since Path would drop a trailing slash and spoil an address. The shell
# completes them itself, as it does wherever a command offers no choices.
_Source = Annotated[str, typer.Argument(metavar="SOURCE", help="The checkpoint to read.")]
_Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="The converted checkpoint.")]
_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress or summary.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"streamvit {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Note --json first, since typer refuses an unknown option before it has seen them all."""
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            if as_json:
                print_error("usage", error.format_message())
            raise


def _command(name: str, *options: str, example: str) -> Callable[[Body], Body]:
    """Register a command. typer reads its signature, so these options replace its `**given`."""

    def register(body: Body) -> Body:
        own = [
            each
            for each in signature(body).parameters.values()
            if each.kind is not each.VAR_KEYWORD
        ]
        arguments = [each for each in own if each.kind is not each.KEYWORD_ONLY]
        parameters = [*arguments, *map(_parameter, options), *own[len(arguments) :]]

        @wraps(body)
        def command(**given: Any) -> None:
            with exit_statuses(given["as_json"]):
                body(**given)

        command.__annotations__ = {each.name: each.annotation for each in parameters}
        vars(command)["__signature__"] = signature(body).replace(parameters=parameters)
        return app.command(name, cls=_Command, epilog=f"Example: streamvit {example}")(command)

    return register


def _parameter(name: str) -> Parameter:
    option = OPTIONS[name]
    value, is_switch = option.value, option.value.types == (bool,)
    declaration = typer.Option(
        option.flag,
        metavar=option.metavar or None,
        help=option.help + " Repeatable." * value.is_repeatable,
        autocompletion=lambda: list(value.choices()),
    )
    kind = bool if is_switch else list[str] | None if value.is_repeatable else str | None
    default = False if is_switch else None
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declaration]
    )


@_command("run", *OPTIONS, example="run llava-hf/ out.ckpt --target mindspore")
def run_command(
    source: _Source, output: _Output, *, as_json: _Json = False, quiet: _Quiet = False, **given: Any
) -> None:
    """Convert a checkpoint, or resume a conversion.

    SOURCE is a file, a model folder, an index of shards, or an address (hf://, https://, s3://).
    OUTPUT is a file, whose suffix picks the format, or a folder/ for shards.
    """
    options = parse_options(given)
    conversion = _prepare(source, output, options)
    with showing_progress(quiet) as on_progress:
        report = convert.carry_out(conversion, on_progress)
    subject = "the plan" if options.dry_run else f"the summary of {output}, which is complete"
    _show(report, results.print_summary, as_json, quiet, subject)
    sys.exit(1 if report.like and not report.like.holds else 0)


@_command("inspect", "key", "recipe", example="inspect llava-hf/")
def inspect_command(source: _Source, *, as_json: _Json = False, **given: Any) -> None:
    """Show a checkpoint's format, model and tensors, from its headers."""
    _show(inspect.inspect(source, parse_options(given)), results.print_inspection, as_json)


@_command(
    "verify",
    *(*names_of(OutputOptions), "max_memory", "threads"),
    example="verify llava-hf/ out.ckpt --target mindspore",
)
def verify_command(
    source: _Source, output: _Output, *, as_json: _Json = False, quiet: _Quiet = False, **given: Any
) -> None:
    """Check that OUTPUT holds what `run` gives, and the same model as SOURCE."""
    conversion = _prepare(source, output, parse_options(given))
    with showing_progress(quiet) as on_progress:
        comparison = verify.verify(conversion, on_progress)
    _show(comparison, results.print_comparison, as_json, quiet)
    sys.exit(0 if comparison.same else 1)


@_command(
    "diff", "recipe", "max_memory", "threads", example="diff vit-hf/ vit_timm_fp16.pth --atol 1e-3"
)
def diff_command(
    a: Annotated[str, typer.Argument(metavar="A", help="One checkpoint.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The other.")],
    *,
    atol: Annotated[
        float, typer.Option(metavar="X", help="The absolute error that is no difference.")
    ] = 0,
    rtol: Annotated[
        float, typer.Option(metavar="X", help="The same, as a share of B's value. The two add up.")
    ] = 0,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Which weights: once for both, or A's and then B's."),
    ] = None,
    as_json: _Json = False,
    quiet: _Quiet = False,
    **given: Any,
) -> None:
    """Compare two checkpoints, across formats and dialects."""
    tolerance = Tolerance(parse_tolerance("--atol", atol), parse_tolerance("--rtol", rtol))
    options = parse_options(given)
    with showing_progress(quiet) as on_progress:
        comparison = diff.diff(a, b, key or [], tolerance, options, on_progress)
    _show(comparison, results.print_comparison, as_json, quiet)
    sys.exit(0 if comparison.same else 1)


@_command("batch", "max_memory", "dry_run", example="batch jobs.toml --max-memory 128MiB")
def batch_command(
    jobs: Annotated[str, typer.Argument(metavar="JOBS", help="The batch file.")],
    *,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS|local", help="Run the jobs on Dask.")
    ] = None,
    as_json: _Json = False,
    quiet: _Quiet = False,
    **given: Any,
) -> None:
    """Run the conversions of a TOML file.

    JOBS has [defaults] and [[job]] tables, whose keys are source, output and the options of `run`.
    A rerun skips the jobs that are finished, and resumes the rest.
    """
    path, options = parse_path("batch file", jobs), parse_options(given)
    with screen(quiet) as shown:
        report = run_batch(
            path,
            BatchDisplay(shown),
            address=cluster,
            max_memory=options.max_memory,
            dry_run=options.dry_run,
        )
    _show(report, results.print_batch, as_json, quiet)
    sys.exit(1 if report.failed else 0)


@_command("targets", "recipe", example="targets --json")
def targets_command(*, as_json: _Json = False, **given: Any) -> None:
    """List the dialects, their settings and the formats."""
    _show(list_targets(parse_options(given).catalogue), results.print_targets, as_json)


def _prepare(source: str, output: str, options: Options) -> Conversion:
    """Plan a conversion, and print its warnings while a long job can still be stopped."""
    conversion = convert.prepare(source, output, options)
    for warning in conversion.ledger.warnings:
        log(f"warning: {warning}")
    return conversion


def _show(
    result: Result,
    print_text: Callable[[Result], None],
    as_json: bool,
    quiet: bool = False,
    subject: str = "the result",
) -> None:
    with explaining(f"print {subject}"), suppress(BrokenPipeError), flushing(sys.stdout):
        if as_json:
            json.dump(result, sys.stdout, indent=2, default=_fields_of)
            print()
        elif not quiet:
            print_text(result)


def _fields_of(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields. `asdict` would copy them, and `vars` fails on slots."""
    return {each.name: getattr(record, each.name) for each in fields(record)}

"""The commands. Each imports what it needs when it runs, so that help comes at once."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from streamvit import Error, __version__
from streamvit.cli import flags
from streamvit.cli.streams import flushing, log
from streamvit.errors import explaining, message_of

Result = TypeVar("Result")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"streamvit {__version__}")
        raise typer.Exit


@app.callback()
def streamvit(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Convert vision and vision-language checkpoints between frameworks, in about 100 MiB."""


Source = Annotated[
    str,
    typer.Argument(help="A file, a model folder or an index of shards; or hf://, https://, s3://."),
]
Jobs = Annotated[str, typer.Argument(help="A file of [defaults] and [[job]] tables.")]
Output = Annotated[
    str, typer.Argument(help="A file, whose suffix picks the format, or a folder/ for shards.")
]


@app.command(epilog="Example: streamvit run llava-hf/ out.ckpt --target mindspore")
@flags.taking(flags.CONVERSION, flags.WRITING, flags.RESOURCES, flags.JSON, flags.QUIET)
def run(source: Source, output: Output, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Convert a checkpoint, or go on with a conversion that broke off."""
    with _exit_statuses():
        from streamvit import conversion
        from streamvit.cli.progress import showing_progress
        from streamvit.cli.summary import print_summary
        from streamvit.options import Job

        job = Job.parse(source, output, **options)
        with showing_progress(quiet) as on_progress:
            report = conversion.run(job, on_progress)
        subject = "the plan" if job.dry_run else f"the summary of {output}, which is complete"
        _show(report, print_summary, as_json, quiet, subject)
    if report.like and not report.like.holds:
        raise typer.Exit(1)


@app.command(epilog="Example: streamvit inspect llava-hf/")
@flags.taking(flags.KEY, flags.RECIPE, flags.JSON)
def inspect(source: Source, *, as_json: bool, **options: Any) -> None:
    """Show a checkpoint's format, model and tensors, from its headers."""
    with _exit_statuses():
        from streamvit import inspection
        from streamvit.cli.inspection import print_inspection
        from streamvit.options import TensorOptions
        from streamvit.values import parse_location

        parsed = TensorOptions.parse(**options)
        found = inspection.inspect(parse_location("source", source), parsed.key, parsed.catalogue)
        _show(found, print_inspection, as_json)


@app.command(epilog="Example: streamvit verify llava-hf/ out.ckpt --target mindspore")
@flags.taking(flags.CONVERSION, flags.RESOURCES, flags.JSON, flags.QUIET)
def verify(source: Source, output: Output, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Check that OUTPUT holds, bit for bit, what `run` gives with these options."""
    with _exit_statuses():
        from streamvit import verification
        from streamvit.cli.comparison import print_comparison
        from streamvit.cli.progress import showing_progress
        from streamvit.options import Job

        job = Job.parse(source, output, **options)
        with showing_progress(quiet) as on_progress:
            comparison = verification.verify(job, on_progress)
        _show(comparison, print_comparison, as_json, quiet)
    raise typer.Exit(0 if comparison.same else 1)


@app.command(epilog="Example: streamvit diff vit-hf/ vit_timm_fp16.pth --atol 1e-3")
@flags.taking(flags.DIFFERENCE, flags.RECIPE, flags.RESOURCES, flags.JSON, flags.QUIET)
def diff(a: Source, b: Source, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Compare two checkpoints, across formats and dialects."""
    with _exit_statuses():
        from streamvit import difference
        from streamvit.cli.comparison import print_comparison
        from streamvit.cli.progress import showing_progress

        with showing_progress(quiet) as on_progress:
            comparison = difference.diff(a, b, on_progress, **options)
        _show(comparison, print_comparison, as_json, quiet)
    raise typer.Exit(0 if comparison.same else 1)


@app.command(epilog="Example: streamvit batch jobs.toml --max-memory 128MiB")
@flags.taking(flags.BATCH, flags.JSON, flags.QUIET)
def batch(jobs: Jobs, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Run the conversions of a TOML file. A rerun skips those that are finished."""
    with _exit_statuses():
        from streamvit.batch.running import run_batch
        from streamvit.cli.batch import print_batch, showing_batch
        from streamvit.values import parse_path

        with showing_batch(quiet) as display:
            report = run_batch(parse_path("batch file", jobs), display, **options)
        _show(report, print_batch, as_json, quiet)
    raise typer.Exit(1 if report.failed else 0)


@app.command(epilog="Example: streamvit targets --json")
@flags.taking(flags.RECIPE, flags.JSON)
def targets(*, recipe: str | None, as_json: bool) -> None:
    """List the dialects, their settings and the formats."""
    with _exit_statuses():
        from streamvit.cli.targets import list_targets, print_targets
        from streamvit.options import TensorOptions

        _show(list_targets(TensorOptions.parse(recipe=recipe).catalogue), print_targets, as_json)


def _show(
    result: Result,
    print_text: Callable[[Result], None],
    as_json: bool,
    quiet: bool = False,
    subject: str = "the result",
) -> None:
    with explaining(f"print {subject}"), suppress(BrokenPipeError), flushing(sys.stdout):
        if as_json:
            json.dump(result, sys.stdout, indent=2, default=vars)
            print()
        elif not quiet:
            print_text(result)


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError) as error:
        _stop(f"error: {message_of(error)}", 2)
    except KeyboardInterrupt as interrupt:
        _stop(message_of(interrupt), 130)


def _stop(message: str, status: int) -> NoReturn:
    log(message)
    raise typer.Exit(status) from None

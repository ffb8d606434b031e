"""The commands. Each imports what it needs when it runs, so that help comes at once."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import click

from streamvit import Error, __version__
from streamvit.cli.flags import (
    BATCH,
    CONVERSION,
    DIFFERENCE,
    JSON,
    KEY,
    QUIET,
    RECIPE,
    RESOURCES,
    WRITING,
)
from streamvit.cli.streams import flushing, log
from streamvit.errors import explaining, message_of

Result = TypeVar("Result")
Body = Callable[..., None]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="streamvit %(version)s", help="Show the version.")
def app() -> None:
    """Convert vision and vision-language checkpoints between frameworks, in about 100 MiB."""


def _command(arguments: str, *options: click.Option, example: str) -> Callable[[Body], object]:
    parameters = [*(click.Argument([name]) for name in arguments.split()), *options]

    def register(body: Body) -> object:
        return app.command(params=parameters, epilog=f"Example: streamvit {example}")(
            _exit_statuses()(body)
        )

    return register


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError) as error:
        log(f"error: {message_of(error)}")
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        log(message_of(interrupt))
        sys.exit(130)


@_command(
    "source output",
    *(*CONVERSION, *WRITING, *RESOURCES, JSON, QUIET),
    example="run llava-hf/ out.ckpt --target mindspore",
)
def run(source: str, output: str, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Convert a checkpoint, or resume a conversion.

    SOURCE is a file, a model folder, an index of shards, or an address (hf://, https://, s3://).
    OUTPUT is a file, whose suffix picks the format, or a folder/ for shards.
    """
    from streamvit import conversion
    from streamvit.cli.progress import showing_progress
    from streamvit.cli.summary import print_summary
    from streamvit.options import Job

    job = Job.parse(source, output, **options)
    with showing_progress(quiet) as on_progress:
        report = conversion.run(job, on_progress)
    subject = "the plan" if job.dry_run else f"the summary of {output}, which is complete"
    _show(report, print_summary, as_json, quiet, subject)
    sys.exit(1 if report.like and not report.like.holds else 0)


@_command("source", KEY, RECIPE, JSON, example="inspect llava-hf/")
def inspect(source: str, *, key: str | None, recipe: str | None, as_json: bool) -> None:
    """Show a checkpoint's format, model and tensors, from its headers."""
    from streamvit.checking import inspection
    from streamvit.cli.inspection import print_inspection
    from streamvit.dialects.recipes import catalogue_with
    from streamvit.values import parse_location

    catalogue = catalogue_with(recipe)
    found = inspection.inspect(parse_location("source", source), key, catalogue)
    _show(found, print_inspection, as_json)


@_command(
    "source output",
    *(*CONVERSION, *RESOURCES, JSON, QUIET),
    example="verify llava-hf/ out.ckpt --target mindspore",
)
def verify(source: str, output: str, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Check that OUTPUT holds, bit for bit, what `run` gives."""
    from streamvit.checking import verification
    from streamvit.cli.comparison import print_comparison
    from streamvit.cli.progress import showing_progress
    from streamvit.options import Job
    from streamvit.planning import prepare

    job = Job.parse(source, output, **options)
    with showing_progress(quiet) as on_progress:
        comparison = verification.verify(prepare(job), on_progress)
    _show(comparison, print_comparison, as_json, quiet)
    sys.exit(0 if comparison.same else 1)


@_command(
    "a b",
    *(*DIFFERENCE, *RESOURCES, JSON, QUIET),
    example="diff vit-hf/ vit_timm_fp16.pth --atol 1e-3",
)
def diff(a: str, b: str, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Compare two checkpoints, across formats and dialects."""
    from streamvit.checking import difference
    from streamvit.cli.comparison import print_comparison
    from streamvit.cli.progress import showing_progress

    with showing_progress(quiet) as on_progress:
        comparison = difference.diff(a, b, on_progress, **options)
    _show(comparison, print_comparison, as_json, quiet)
    sys.exit(0 if comparison.same else 1)


@_command("jobs", *BATCH, JSON, QUIET, example="batch jobs.toml --max-memory 128MiB")
def batch(jobs: str, *, as_json: bool, quiet: bool, **options: Any) -> None:
    """Run the conversions of a TOML file.

    JOBS has [defaults] and [[job]] tables, whose keys are source, output and the options of `run`.
    A rerun skips the jobs that are finished, and resumes the rest.
    """
    from streamvit.batch.running import run_batch
    from streamvit.cli.batch import print_batch, showing_batch
    from streamvit.values import parse_path

    with showing_batch(quiet) as display:
        report = run_batch(parse_path("batch file", jobs), display, **options)
    _show(report, print_batch, as_json, quiet)
    sys.exit(1 if report.failed else 0)


@_command("", RECIPE, JSON, example="targets --json")
def targets(*, recipe: str | None, as_json: bool) -> None:
    """List the dialects, their settings and the formats."""
    from streamvit.cli.targets import list_targets, print_targets
    from streamvit.dialects.recipes import catalogue_with

    _show(list_targets(catalogue_with(recipe)), print_targets, as_json)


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

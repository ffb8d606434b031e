"""The commands. Each imports what it needs when it runs, so that help comes at once."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Annotated

import typer

from streamvit import Error, __version__
from streamvit.cli import flags
from streamvit.cli.streams import flushing, log
from streamvit.errors import explaining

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


@app.command(epilog="Example: streamvit run llava-hf/ out.ckpt --target mindspore")
def run(
    source: Annotated[str, typer.Argument(help="A file, a model folder or an index of shards.")],
    output: Annotated[
        str,
        typer.Argument(help="A file, whose suffix picks the format, or a folder/ for shards."),
    ],
    target: flags.Target = None,
    source_dialect: flags.SourceDialect = None,
    format: flags.Format = None,
    dtype: flags.Dtype = None,
    key: flags.Key = None,
    recipe: flags.Recipe = None,
    rename: flags.Rename = None,
    only: flags.Only = None,
    drop: flags.Drop = None,
    unmapped: flags.Unmapped = "error",
    heads: flags.Heads = None,
    image_size: flags.ImageSize = None,
    grid: flags.Grid = None,
    resize: flags.Resize = None,
    frames: flags.Frames = None,
    inflate: flags.Inflate = None,
    global_pool: flags.GlobalPool = False,
    settings: flags.Settings = None,
    pipeline: flags.Pipeline = None,
    max_shard_size: flags.MaxShardSize = None,
    max_memory: flags.MaxMemory = None,
    threads: flags.Threads = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
) -> None:
    """Convert a checkpoint."""
    with _exit_statuses():
        from streamvit import conversion
        from streamvit.cli.progress import showing_progress
        from streamvit.cli.summary import print_summary
        from streamvit.options import OutputOptions, ResourceOptions, TensorOptions

        options = (
            TensorOptions.parse(
                key=key,
                target=target,
                source_dialect=source_dialect,
                dtype=dtype,
                recipe=recipe,
                rename=rename,
                only=only,
                drop=drop,
                unmapped=unmapped,
                heads=heads,
                image_size=image_size,
                grid=grid,
                resize=resize,
                frames=frames,
                inflate=inflate,
                global_pool=global_pool,
                set=settings,
            ),
            OutputOptions.parse(output, format, max_shard_size, pipeline, overwrite),
            ResourceOptions.parse(max_memory, threads),
        )
        with showing_progress(quiet) as on_progress:
            report = conversion.run(source, *options, on_progress)
        action = f"print the summary of {output}, which is complete"
        with explaining(action), suppress(BrokenPipeError), flushing(sys.stdout):
            if as_json:
                print(json.dumps(asdict(report), indent=2))
            elif not quiet:
                print_summary(report)


@app.command(epilog="Example: streamvit targets --json")
def targets(recipe: flags.Recipe = None, as_json: flags.Json = False) -> None:
    """List the dialects, their settings and the formats."""
    with _exit_statuses():
        from streamvit.cli.targets import list_targets, print_targets
        from streamvit.options import TensorOptions

        listed = list_targets(TensorOptions.parse(recipe=recipe).catalogue)
        with explaining("print the list"), suppress(BrokenPipeError), flushing(sys.stdout):
            if as_json:
                print(json.dumps(listed, indent=2))
            else:
                print_targets(listed)


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except Error as error:
        log(f"error: {error}")
        raise typer.Exit(2) from None
    except MemoryError:
        log("error: Out of memory. Use a lower --max-memory or fewer --threads.")
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        log("Interrupted.")
        raise typer.Exit(130) from None

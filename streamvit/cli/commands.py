"""The commands. Each imports what it needs when it runs, so that help comes at once."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Annotated

import typer

from streamvit import Error, __version__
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
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The dialect to write. Left out, names are unchanged."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="The format to write, whatever the suffix.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Cast floats to float32, float16 or bfloat16."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Which weights of a training checkpoint; . for all."),
    ] = None,
    heads: Annotated[
        int | None, typer.Option(metavar="N", help="Attention heads, where the target needs them.")
    ] = None,
    unmapped: Annotated[
        str, typer.Option(metavar="error|keep|drop", help="For tensors that no rule knows.")
    ] = "error",
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For a folder. 5GB by default.")
    ] = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="A ceiling on peak memory, such as 80MiB.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="By default one a processor, up to 4.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an older output.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress or summary.")] = False,
) -> None:
    """Convert a checkpoint."""
    with _exit_statuses():
        from streamvit import conversion
        from streamvit.cli.progress import showing_progress
        from streamvit.cli.summary import print_summary
        from streamvit.options import OutputOptions, ResourceOptions, TensorOptions

        options = (
            TensorOptions.parse(key, target, dtype, heads, unmapped),
            OutputOptions.parse(output, format, max_shard_size, overwrite),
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

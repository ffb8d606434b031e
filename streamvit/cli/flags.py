"""The options of the commands, each with its help."""

from typing import Annotated, Any

import typer


def _option(name: str, metavar: str | None, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


Text = str | None
Texts = list[str] | None

Target = Annotated[
    Text, _option("--target", "NAME", "The dialect to write. Left out, names are unchanged.")
]
SourceDialect = Annotated[
    Text, _option("--source", "NAME", "The source's dialect, where its names leave it open.")
]
Format = Annotated[Text, _option("--format", "NAME", "The format to write, whatever the suffix.")]
Dtype = Annotated[Text, _option("--dtype", "TYPE", "Cast floats to float32, float16 or bfloat16.")]
Key = Annotated[
    Text, _option("--key", "PATH", "Which weights of a training checkpoint; . for all.")
]

Recipe = Annotated[Text, _option("--recipe", "FILE", "A dialect file of your own.")]
Rename = Annotated[Texts, _option("--rename", "OLD=NEW", "Edit the source's names. Repeatable.")]
Only = Annotated[Texts, _option("--only", "GLOB", "Take only these tensors. Repeatable.")]
Drop = Annotated[Texts, _option("--drop", "GLOB", "Leave these tensors out. Repeatable.")]
Unmapped = Annotated[str, _option("--unmapped", "error|keep|drop", "For tensors without a rule.")]

Heads = Annotated[Text, _option("--heads", "N", "Attention heads; by part, vision=12,text=8.")]
ImageSize = Annotated[Text, _option("--image-size", "N|HxW", "Resize the position embeddings.")]
Grid = Annotated[Text, _option("--grid", "HxW", "The source's patches, if they are no square.")]
Resize = Annotated[Text, _option("--resize", "METHOD", "By default the target's own method.")]
Frames = Annotated[int | None, _option("--frames", "N", "Resize or generate temporal weights.")]
Inflate = Annotated[
    Text, _option("--inflate", "METHOD", "For more frames: bilinear (default), nearest or zeros.")
]
GlobalPool = Annotated[
    bool, _option("--global-pool", None, "For a model that averages its patch tokens.")
]
Settings = Annotated[
    Texts, _option("--set", "KEY=VALUE", "A setting that `targets` lists. Repeatable.")
]

Pipeline = Annotated[
    Text, _option("--pipeline", "3,3|auto:2", "One shard for each stage, by its blocks.")
]
MaxShardSize = Annotated[Text, _option("--max-shard-size", "SIZE", "For a folder. 5GB by default.")]
MaxMemory = Annotated[
    Text, _option("--max-memory", "SIZE", "A ceiling on peak memory, such as 80MiB.")
]
Threads = Annotated[int | None, _option("--threads", "N", "By default one a processor, up to 4.")]
Overwrite = Annotated[bool, _option("--overwrite", None, "Replace an older output.")]
Json = Annotated[bool, _option("--json", None, "Print the result as JSON.")]
Quiet = Annotated[bool, _option("--quiet", None, "Show no progress or summary.")]

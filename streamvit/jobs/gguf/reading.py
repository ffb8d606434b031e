"""What a GGUF as the source settles: how its names are read, and what a folder of it holds."""

from collections.abc import Sequence
from dataclasses import replace

from streamvit.checkpoint.source import Source
from streamvit.dialects.configs.gguf import ARCHITECTURE
from streamvit.dialects.fit import Fit
from streamvit.dialects.table import Table
from streamvit.errors import Error, UsageError
from streamvit.jobs.gguf import TARGET
from streamvit.jobs.options import Options
from streamvit.ledger import Ledger

_READ_AS = {"qwen2vl": "qwen2"}  # Without its tower.


def refuse_blocks(source: Source) -> None:
    """No other format can say what their bytes mean."""
    if tensor := next((each for each in source.tensors if each.blocks), None):
        raise UsageError(
            f"{source.name} holds quantised weights, such as {tensor.name!r}. Add --dequantize."
        )


def warn_of_unknown_order(source: Source, fit: Fit, ledger: Ledger) -> None:
    """For llama.cpp's names in another format, which has lost the architecture."""
    is_permuted = fit.source.table.facts.get("gguf_architecture") == "llama"
    if is_permuted and not (source.side_files.config or fit.keeps_names):
        ledger.doubt(
            "row-order",
            "Nothing says which architecture these names of llama.cpp are from, so Q and K are "
            "read as a Llama's, which is wrong for a Qwen2. Convert the GGUF itself, or give "
            "the model's folder with --config.",
        )


def in_its_architecture(source: Source, options: Options) -> Options:
    """The options, with the tables of a GGUF's own architecture to read it by.

    Several have the same names and order their rows differently, whatever --config says.
    """
    architecture = source.side_files.metadata.get(ARCHITECTURE)
    if architecture is None or options.recipe or not (options.target or options.part):
        return options
    dialect, wanted = options.catalogue[TARGET], _READ_AS.get(str(architecture), architecture)
    if tables := [each for each in dialect.tables if each.facts.get("gguf_architecture") == wanted]:
        tables = [replace(each, types={}) for each in tables]
        options = replace(options, source_dialect=replace(dialect, tables=tables))
        return _to_the_same(architecture, tables, options)
    known = dict.fromkeys(
        filter(None, (each.facts.get("gguf_architecture") for each in dialect.tables))
    )
    raise Error(
        f"{source.name} has the architecture {architecture!r:.60}, and streamvit reads these as "
        f"models: {', '.join(known)}. To convert it with its names unchanged, leave --target "
        "out and name one file, such as out.safetensors."
    )


def _to_the_same(architecture: object, tables: Sequence[Table], options: Options) -> Options:
    """The options with which a GGUF that becomes a GGUF keeps its architecture."""
    if not (options.target and options.target.name == TARGET):
        return options
    named = {"gguf_architecture": architecture}
    tables = [replace(each, facts={**each.facts, **named}) for each in tables]
    return replace(options, target=replace(options.target, tables=tables))

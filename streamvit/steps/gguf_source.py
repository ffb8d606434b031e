"""Read a GGUF by the tables of the architecture that it states.

Several architectures have the same names and order their rows differently, whatever --config says.
"""

from collections.abc import Sequence
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs.gguf import ARCHITECTURE, architecture_named
from streamvit.dialects.table import Table
from streamvit.errors import Error
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.steps.hints import tables_for

_FACT = "gguf_architecture"


def follow_architecture(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Narrow the tables to those of the stated architecture. The same dialect keeps it."""
    architecture = checkpoint.side_files.metadata.get(ARCHITECTURE)
    needs_model = options.target or options.part or options.lora
    if architecture is None or not needs_model:
        return checkpoint
    dialect = options.catalogue[checkpoint.format]
    # A recipe may give the tensors any dialect's names, or read an architecture that is not known.
    among = tables_for(checkpoint, options) if options.recipe else dialect.tables
    if tables := tables_in_architecture(checkpoint, among):
        target = checkpoint.target
        if target and (own := tables_in_architecture(checkpoint, target.tables)):
            target = replace(target, tables=own)
        others = (each for each in among if options.recipe and _FACT not in each.facts)
        return replace(checkpoint, tables=[*tables, *others], target=target)
    if options.recipe:
        return checkpoint
    if options.lora:
        raise Error(
            f"streamvit does not know the architecture of {checkpoint.name}, so it cannot find an "
            "adapter's layers in it. Name the folder that the adapter was trained on."
        )
    known = dict.fromkeys(filter(None, (each.facts.get(_FACT) for each in dialect.tables)))
    raise Error(
        f"{checkpoint.name} has the architecture {architecture!r:.60}, and streamvit reads these "
        f"as models: {', '.join(known)}. To convert it with its names unchanged, leave --target "
        "out and name one file, such as out.safetensors."
    )


def tables_in_architecture(checkpoint: Checkpoint, tables: Sequence[Table]) -> Sequence[Table]:
    """Keep the tables that are for the architecture that the checkpoint states, if it does."""
    if (stated := checkpoint.side_files.metadata.get(ARCHITECTURE)) is None:
        return []
    wanted = architecture_named(stated).get("read_as", stated)
    return [
        replace(table, types={}, facts={**table.facts, _FACT: stated})
        for table in tables
        if table.facts.get(_FACT) == wanted
    ]


def doubt_row_order(checkpoint: Checkpoint, table: Table, ledger: Ledger) -> None:
    """Doubt llama.cpp's names in another format, which has lost the architecture."""
    risk = _FACT in table.facts and architecture_named(table.facts[_FACT]).get("row_order")
    if risk and not checkpoint.side_files.config:
        ledger.doubt(
            "row-order",
            f"Nothing says which architecture these names of llama.cpp are from, so {risk}. "
            "Convert the GGUF itself, or give the model's folder with --config.",
        )

"""Judge an output that an earlier release finished, and that this one would write otherwise.

It is kept only if it holds the very same model. It may repeat a tied head, and have its tensors in
another order. Any other difference is a fault that has been mended since, or a job that changed.
"""

from collections.abc import Collection
from pathlib import Path

from streamvit.checkpoint import Checkpoint, folders, side_files
from streamvit.dialects.catalogue import tables_of
from streamvit.dialects.configs.behaviour import are_alike
from streamvit.dialects.configs.tied import stating
from streamvit.engine.loop import OnProgress
from streamvit.engine.sinks.comparison import Tolerance
from streamvit.errors import Error, ExternalError
from streamvit.jobs import verify
from streamvit.jobs.diff import Side, compare_sides
from streamvit.jobs.second_opinion import as_a_source
from streamvit.ledger import Ledger
from streamvit.output.conversion import Conversion
from streamvit.steps import ties


def is_still_right(
    conversion: Conversion, recorded: Collection[str], on_progress: OnProgress
) -> bool:
    """Does the output, whose files were recorded under these names, hold what the job gives?"""
    try:
        written = verify.open_output(conversion)
        source = as_a_source(conversion, written)
        extra = len(written.tensors) - len(conversion.ledger.written)
        return (
            written.format == conversion.output.format.name
            and (not extra or _repeated_heads(conversion, source) == extra)
            and _has_the_same_files(conversion, recorded, may_differ_in_shards=bool(extra))
            and _has_the_same_keys(conversion, source)
            and _has_the_planned_tensors(conversion, written, on_progress)
        )
    except ExternalError:
        raise
    except Error:
        return False


def _repeated_heads(conversion: Conversion, output: Checkpoint) -> int:
    tables = tables_of(conversion.options.catalogue, output.tensors)
    return len(output.tensors) - len(ties.settle(output, tables, Ledger(), drop=True).tensors)


def _has_the_same_files(
    conversion: Conversion, recorded: Collection[str], *, may_differ_in_shards: bool
) -> bool:
    names = {Path(each).name for each in recorded}
    odd = names ^ {Path(file.name).name for file in conversion.plan}
    if odd and not (may_differ_in_shards and all(map(folders.NUMBERED.fullmatch, odd))):
        return False
    for file in conversion.plan:
        path = conversion.output.path_of(file.name)
        if file.name == "config.json":
            old = side_files.read(path)  # Beside both tables, it may be silent on their tie.
            if conversion.files.as_loaded.config not in (old, stating(old, is_tied=True)):
                return False
        elif file.name in conversion.files.beside and not verify.holds(path, file, is_beside=True):
            return False
    return True


def _has_the_same_keys(conversion: Conversion, output: Checkpoint) -> bool:
    planned, found = conversion.files.as_loaded.metadata, output.side_files.metadata
    keys = (key for key in {*planned, *found} if not key.startswith("split."))
    return all(are_alike(planned.get(key), found.get(key)) for key in keys)


def _has_the_planned_tensors(
    conversion: Conversion, written: Checkpoint, on_progress: OnProgress
) -> bool:
    sides = Side("", conversion.ledger.written), Side("", written.tensors)
    found = compare_sides(*sides, Tolerance(), conversion.options, conversion.earlier, on_progress)
    return not (
        found.only_in_first or found.shapes or found.dtypes or found.differences or found.faults
    )

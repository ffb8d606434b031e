"""Verify an output that another release finished, since only that one could check its digest.

It is right if it holds the very same model. Its files may differ from those that this release
writes: in the order of their tensors, by a repeated tied head, or by saying less.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from streamvit.batch.ledger import Record
from streamvit.checkpoint import Checkpoint, folders, side_files
from streamvit.dialects.catalogue import tables_of
from streamvit.dialects.configs.behaviour import are_alike
from streamvit.engine.loop import OnProgress
from streamvit.engine.sinks.comparison import Tolerance
from streamvit.errors import Error, ExternalError
from streamvit.jobs import second_opinion, verify
from streamvit.jobs.diff import Side, compare_sides
from streamvit.ledger import Ledger
from streamvit.output.conversion import Conversion
from streamvit.steps import ties


def is_still_right(conversion: Conversion, record: Record, on_progress: OnProgress) -> bool:
    """Does the recorded output hold what the job gives?"""
    try:
        written = verify.open_output(conversion)
        repeats_head = len(written.tensors) > len(conversion.ledger.written)
        if repeats_head:
            tables = tables_of(conversion.options.catalogue, written.tensors)
            written = ties.settle(written, tables, Ledger(), drop=True)
        return (
            written.format == conversion.output.format.name
            and (repeats_head or _shards(record.files) == _shards(conversion.files.weights))
            and _has_right_side_files(conversion, record)
            and _has_the_same_keys(conversion, written)
            and _has_the_planned_tensors(conversion, written, on_progress)
            and not second_opinion.faults_of(conversion, written, on_progress)
        )
    except ExternalError:
        raise
    except Error:
        return False


def _shards(names: Collection[str]) -> int:
    return max(sum(bool(folders.NUMBERED.fullmatch(Path(name).name)) for name in names), 1)


def _has_right_side_files(conversion: Conversion, record: Record) -> bool:
    """Has it the planned side files and no others? Version 1 of the ledger stands for fewer."""
    known = {Path(file.name).name for file in conversion.plan}
    others = {Path(name).name for name in record.files} - known
    if not all(folders.NUMBERED.fullmatch(name) or folders.is_index(name) for name in others):
        return False
    target = conversion.options.target
    for file in (each for each in conversion.plan if each.name in conversion.files.beside):
        path = conversion.output.path_of(file.name)
        if not path.is_file():
            is_right = record.version == 1
        elif file.name == "config.json" and not (target and target.runtime):
            # A runtime has defaults of its own, so a config that says less might mislead it.
            is_right = _is_within(side_files.read(path), conversion.files.as_loaded.config)
        else:
            is_right = verify.holds(path, file, is_beside=True)
        if not is_right:
            return False
    return True


def _is_within(older: Any, newer: Any) -> bool:
    if isinstance(older, Mapping) and isinstance(newer, Mapping):
        return all(key in newer and _is_within(each, newer[key]) for key, each in older.items())
    return bool(older == newer)


def _has_the_same_keys(conversion: Conversion, written: Checkpoint) -> bool:
    """Has the model's file the planned keys in any order, and each companion its planned header?"""
    planned, found = conversion.files.as_loaded.metadata, written.side_files.metadata
    keys = (key for key in {*planned, *found} if not key.startswith("split."))
    companions = (file for file in conversion.plan if file.name in conversion.files.companions)
    return all(are_alike(planned.get(key), found.get(key)) for key in keys) and all(
        verify.holds(conversion.output.path_of(each.name), each, is_beside=False)
        for each in companions
    )


def _has_the_planned_tensors(
    conversion: Conversion, written: Checkpoint, on_progress: OnProgress
) -> bool:
    sides = Side("", conversion.ledger.written), Side("", written.tensors)
    found = compare_sides(*sides, Tolerance(), conversion.options, conversion.earlier, on_progress)
    return found.same and not found.dtypes

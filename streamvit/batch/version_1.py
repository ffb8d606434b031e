"""The plan by which version 0.1 wrote a folder, so that its finished jobs are not redone.

It always wrote shards, copied fewer side files, and put less in a config. A folder whose config
says otherwise than today's was wrong, or had other options, and is written again.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from streamvit.checkpoint import side_files
from streamvit.checkpoint.shards import lay_out_shards, shards_by_size
from streamvit.engine.plan import Plan, plan_file
from streamvit.errors import explaining
from streamvit.formats import FileFormat, Segment
from streamvit.output.conversion import Conversion
from streamvit.targets.plain.weights import DEFAULT_SHARD_SIZE, DEVICE_MAP

_CONFIG = "config.json"


def plan_of(conversion: Conversion, recorded: Iterable[str]) -> Plan | None:
    output, files = conversion.output, conversion.files
    is_local = isinstance(output.path, Path)
    if not (is_local and output.has_shards and isinstance(output.writer, FileFormat)):
        return None
    names = {Path(each).name for each in recorded}
    beside: dict[str, Iterable[Segment]] = {}
    if _CONFIG in names:
        with explaining(f"read {output.path}"):
            older = Path(str(output.path), _CONFIG).read_bytes()
        newer = b"".join(each for each in files.beside.get(_CONFIG, ()) if isinstance(each, bytes))
        if not (newer and _is_within(json.loads(older), json.loads(newer))):
            return None
        entries = conversion.source.side_files.entries.items()
        copied = {name: path for name, path in entries if name in names - {_CONFIG}}
        beside = {_CONFIG: [older]} | dict(
            side_files.copies({name: copied[name] for name in filter(side_files.role_of, copied)})
        )
    if DEVICE_MAP in files.beside:
        beside[DEVICE_MAP] = files.beside[DEVICE_MAP]
    weights = files.weights
    if len(weights) == 1:
        size = conversion.options.max_shard_size or DEFAULT_SHARD_SIZE
        shards = shards_by_size(conversion.ledger.written, size)
        weights = lay_out_shards(output.writer, shards)
    return [plan_file(name, list(each)) for name, each in {**beside, **weights}.items()]


def _is_within(older: Any, newer: Any) -> bool:
    if isinstance(older, dict) and isinstance(newer, dict):
        return all(key in newer and _is_within(each, newer[key]) for key, each in older.items())
    return bool(older == newer)

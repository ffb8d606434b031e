"""A further source, and its entries in the ledger, which say where each comes from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.source import open_source
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger


def open_added(path: Location, ledger: Ledger, weights: Location | None = None) -> Checkpoint:
    """Open a further source, or only these `weights` of it. The ledger calls it by its `path`."""
    own = Ledger()
    source = open_source(weights or path, None, own)
    tensors = [replace(each, origins=(f"{each.name} in {path}",)) for each in source.tensors]
    ledger.read.extend(replace(each, name=each.origin) for each in tensors)
    ledger.left_out.update({f"{name} in {path}": why for name, why in own.left_out.items()})
    ledger.take_remarks(own)
    return replace(source, tensors=tensors)


def joined(
    source: Checkpoint, added: Checkpoint, used: Sequence[Location], ledger: Ledger
) -> Checkpoint:
    """Count both checkpoints' files as the source's, with the `used` side files of the added."""
    for name, path in added.side_files.entries.items():
        if path not in added.files:
            fate = "rewritten" if path in used else "only its tensors and settings are added"
            ledger.side_files[f"{name} in {added.name}"] = fate
    local = [each for each in used if isinstance(each, Path)]
    local = [*source.local_files, *added.local_files, *local]
    return replace(source, local_files=local, files=[*source.files, *added.files, *used])

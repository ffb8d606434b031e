"""A further source, and its entries in the ledger, which say where each comes from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from streamvit.checkpoint import diagnosis
from streamvit.checkpoint.source import Source, open_source
from streamvit.errors import explaining
from streamvit.io.files import File
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger


def open_added(path: Location, ledger: Ledger) -> Source:
    own = Ledger()
    source = open_source(path, None, own)
    tensors = [replace(each, origins=(f"{each.name} in {path}",)) for each in source.tensors]
    ledger.read.extend(replace(each, name=each.origin) for each in tensors)
    ledger.left_out.update({f"{name} in {path}": why for name, why in own.left_out.items()})
    ledger.take_remarks(own)
    return replace(source, tensors=tensors)


def open_trained(path: Location, ledger: Ledger) -> Source:
    """The trainer writes the file even if it trained nothing but the adapter."""
    with explaining(f"read {path}"):
        format = diagnosis.format_of(file := File.at(path))
        is_empty = not any(entry.describe for entry in format.read(file))
    if not is_empty:
        return open_added(path, ledger)
    local = [path] if isinstance(path, Path) else []
    return Source(str(path), format.name, format.is_tree, [], "", local, [path])


def joined(source: Source, added: Source, used: Sequence[Location], ledger: Ledger) -> Source:
    """With the files of both. `used` are those of the added one's side files that count."""
    for name, path in added.side_files.entries.items():
        if path not in added.files:
            fate = "rewritten" if path in used else "only its tensors and settings are added"
            ledger.side_files[f"{name} in {added.name}"] = fate
    local = [each for each in used if isinstance(each, Path)]
    parts = [*source.parts, *added.parts, *local]
    return replace(source, parts=parts, files=[*source.files, *added.files, *used])

"""Take the tokenizer and the processor that a trainer saved with an adapter."""

from dataclasses import replace

from streamvit.checkpoint import side_files
from streamvit.checkpoint.adapters import Adapter
from streamvit.checkpoint.side_files import SideFiles
from streamvit.checkpoint.source import Source
from streamvit.errors import listing
from streamvit.ledger import Ledger

_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"}
_TAKEN_ROLES = ("tokenizer", "generation", "images", "whole")


def with_files_of(adapter: Adapter, source: Source, side: SideFiles, ledger: Ledger) -> SideFiles:
    """A trainer saves the tokenizer with the adapter, and that one may have more tokens."""
    entries = adapter.source.side_files.entries
    taken = {
        name: each for name, each in entries.items() if side_files.role_of(name) in _TAKEN_ROLES
    }
    read = [*source.files, *adapter.source.files]
    for name, path in entries.items():
        if name not in taken and path not in read:
            ledger.side_files.setdefault(f"{name} in {adapter.source.name}", "no loader needs it")
    if not _VOCABULARIES.isdisjoint(taken):
        older = [
            name for name in side.entries.keys() - taken if side_files.role_of(name) == "tokenizer"
        ]
        side = side.without(older, f"{adapter} has a tokenizer of its own")
    if taken:
        ledger.note(f"Took {listing(taken, most=12)} from {adapter}.")
    kept = {name: each for name, each in side.taken.items() if name not in side.outdated}
    return replace(side, taken=kept | taken)

"""Take the tokenizer and the processor that a trainer saved with an adapter."""

import re
from dataclasses import replace

from streamvit.checkpoint import Checkpoint, side_files
from streamvit.checkpoint.adapters import Adapter
from streamvit.checkpoint.side_files import SideFiles
from streamvit.dialects.configs import without
from streamvit.errors import listing
from streamvit.ledger import Ledger
from streamvit.tokenizer import Tokenizer, generation, stops, templates
from streamvit.tokenizer.added_tokens import CONFIG, SPECIAL_MAP
from streamvit.tokenizer.tokens import unless_damaged

_TAKEN_ROLES = ("tokenizer", "generation", "images", "whole")
_GENERATES = re.compile("CausalLM|ConditionalGeneration|LMHead")  # In the name of a class.


def with_files_of(
    adapter: Adapter, source: Checkpoint, side: SideFiles, ledger: Ledger
) -> SideFiles:
    """Replace the base's side files by those that were saved with the adapter."""
    own = adapter.source.side_files
    names = (name for name in own.entries if side_files.role_of(name) in _TAKEN_ROLES)
    taken = {name: own.entries[name] for name in names}
    read = [*source.files, *adapter.source.files]
    for name, path in own.entries.items():
        if name not in taken and path not in read:
            ledger.side_files.setdefault(f"{name} in {adapter.source.name}", "no loader needs it")
    if not taken:
        return side
    ledger.note(f"Took {listing(taken, most=12)} from {adapter}.")

    merged = side
    if Tokenizer(own).file:
        older = {name for name in side.entries if side_files.role_of(name) == "tokenizer"}
        merged = _without(side, older - {*templates.FILES}, f"{adapter} has a tokenizer of its own")
    outdated, written = without(merged.outdated, *taken), without(merged.written, *taken)
    merged = replace(merged, taken={**merged.taken, **taken}, outdated=outdated, written=written)
    with unless_damaged():
        # A tokenizer that was saved unchanged says nothing of the template of the base's processor.
        if templates.in_files(own) in ({}, templates.of_tokenizer(side)):
            merged = _keeping_templates(side, merged)
        else:
            merged = _replacing_templates(own, merged, f"{adapter} has a template of its own")
    with unless_damaged():
        if taken.keys() & {CONFIG, SPECIAL_MAP, stops.GENERATION}:
            return _with_stops_of(side, merged, ledger)
    return merged


def _without(side: SideFiles, names: set[str], reason: str) -> SideFiles:
    """Leave these files out, be they the base's or an earlier adapter's."""
    side = side.without(names, reason)
    return replace(side, taken=without(side.taken, *names), written=without(side.written, *names))


def _keeping_templates(base: SideFiles, side: SideFiles) -> SideFiles:
    """Put back the templates that lay in a config which the adapter's has replaced."""
    if (chat := templates.of_tokenizer(base)) != templates.of_tokenizer(side):
        side = templates.stating(chat, CONFIG, side)
    if templates.FIELD in base.document(templates.PROCESSOR):
        side = templates.stating(templates.in_files(base), templates.PROCESSOR, side)
    return side


def _replacing_templates(own: SideFiles, side: SideFiles, reason: str) -> SideFiles:
    """Make the adapter's `own` templates those of both the tokenizer and the processor."""
    chat, had_legacy = templates.in_files(own), templates.LEGACY_FILE in side.entries
    side = _without(side, {*templates.FILES} - own.entries.keys(), reason)
    if not templates.of_tokenizer(own):
        side = templates.stating(chat, CONFIG, side)
    if templates.in_files(side) != chat:
        side = templates.stating(chat, templates.PROCESSOR, side)
    # A processor does not look into the tokenizer's config.
    if had_legacy and side.entries.keys().isdisjoint(templates.FILES):
        side = templates.stating(chat, templates.LEGACY_FILE, side)
    return side


def _with_stops_of(base: SideFiles, side: SideFiles, ledger: Ledger) -> SideFiles:
    """Make `generate` stop at the adapter's eos token, and still where the base stops."""
    classes = side.config.get("architectures")
    if classes and not _GENERATES.search(str(classes)):
        return side
    is_replaced = side.entries.get(stops.GENERATION) != base.entries.get(stops.GENERATION)
    ids = Tokenizer(side).stop_ids | (set() if is_replaced else Tokenizer(base).stop_ids)
    if not (new := ids - set(stops.in_generate(side))):
        return side
    ledger.note(f"Added {', '.join(map(str, sorted(new)))} to the ids at which generation stops.")
    return side.writing({stops.GENERATION: generation.stopping_at(side, ids)})

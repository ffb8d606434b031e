"""The signs that merging an adapter would not give the model that was trained."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from math import inf

from streamvit.checkpoint import Checkpoint, adapters
from streamvit.checkpoint.adapters import Adapter
from streamvit.checkpoint.side_files import ADAPTER_CONFIG
from streamvit.checkpoint.source import open_source
from streamvit.dialects.configs import Config, model_types
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.steps.lora.base import NUMBER
from streamvit.tensor.equality import are_equal
from streamvit.tensor.nans import first_not_finite


def check_values(adapter: Adapter, ledger: Ledger) -> None:
    """Read the whole adapter, since one NaN in a factor spoils a whole row or column."""
    if tensor := first_not_finite(adapter.source.tensors):
        ledger.doubt(
            "nan",
            f"{tensor.name!r} in {adapter} holds a NaN or an infinity. The training may have "
            "diverged: take an earlier checkpoint.",
        )


def check_not_merged(adapter: Adapter, source: Checkpoint, ledger: Ledger) -> None:
    """Doubt a base whose folder holds this adapter, as torchtune leaves a merged model."""
    if source.side_files.folder and _holds(source, adapter):
        ledger.doubt(
            "merged-twice",
            f"{source.name} holds {adapter} beside its weights, which may have it merged already, "
            "as torchtune's do. If they have, leave --lora out, and add --accept "
            "unmerged-adapter.",
        )


def check_none_is_beside(source: Checkpoint, ledger: Ledger) -> None:
    """Doubt a model whose folder has an adapter too, which transformers applies as it loads it."""
    side = source.side_files
    has_adapter = ADAPTER_CONFIG in side.entries and side.entries.keys() & adapters.WEIGHTS
    if has_adapter and side.config_path != side.entries[ADAPTER_CONFIG]:  # Or it is the source.
        ledger.doubt(
            "unmerged-adapter",
            f"{source.name} holds an adapter beside the model, and the output would lack it. "
            f"Unless it is merged already, add --lora {source.name} --accept merged-twice.",
        )


def _holds(source: Checkpoint, adapter: Adapter) -> bool:
    """Has the source's folder this adapter, or a copy of it?"""
    entries, ours = source.side_files.entries, adapter.source.tensors
    for name in entries.keys() & adapters.WEIGHTS:
        with suppress(Error):
            theirs = {each.name: each for each in open_source(entries[name], ".", Ledger()).tensors}
            # The first factor of a layer may be frozen, so both are compared.
            sample = [each for each in ours if "lora_" in each.name][:2] or ours[:1]
            pairs = ((each, theirs.get(each.name)) for each in sample)
            if all(other and are_equal(each.array, other.array) for each, other in pairs):
                return True
    return False


def check_depth(
    adapter: Adapter, adapted: Collection[str], names: Iterable[str], config: Config, ledger: Ledger
) -> None:
    """Doubt a base with blocks that the adapter should change and does not.

    `adapted` are those of the base's `names` that it has factors for.
    """
    if not (wanted := adapter.training.blocks):
        return
    blocks = set(filter(None, map(_block_of, adapted)))
    last, kinds = dict(sorted(blocks)), {NUMBER.sub("", name) for name in adapted}
    # Some checkpoints have further blocks, for drafting tokens, that the model does not load.
    depths = (node.get("num_hidden_layers") for node in model_types.nodes_of(config).values())
    depth = max((each for each in depths if type(each) is int), default=inf)

    def is_spared(name: str) -> bool:
        if (block := _block_of(name)) is None or block in blocks or block[1] >= depth:
            return False
        is_wanted = wanted == "every block" or block[1] > last.get(block[0], inf)
        return is_wanted and NUMBER.sub("", name) in kinds

    if spared := listing(filter(is_spared, names), 3):
        ledger.doubt(
            "other-base",
            f"By its config, {adapter} is for {wanted}, and it has nothing for {spared}. Name the "
            "base that it was trained on.",
        )


def _block_of(name: str) -> tuple[str, int] | None:
    """Split off what comes before a name's first level that is a number, and that number."""
    levels = name.split(".")
    for place, level in enumerate(levels):
        if level.isdecimal() and len(level) < 7:
            return ".".join(levels[:place]), int(level)
    return None

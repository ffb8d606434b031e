"""A tokenizer, from the files of transformers to GGUF's metadata and back."""

from collections.abc import Mapping

from streamvit.checkpoint.side_files import SideFiles
from streamvit.formats.gguf import Metadata
from streamvit.ledger import Ledger


def for_gguf(side: SideFiles, rows: int, ledger: Ledger) -> Metadata:
    """The keys under `tokenizer.`, for a model whose embedding has so many rows."""
    ledger.warn(
        "The source has no tokenizer, so llama.cpp takes only token ids for this file. Give the "
        "model's folder with --config."
    )
    return {"tokenizer.ggml.model": "none"}


def files_of(metadata: Metadata, ledger: Ledger) -> Mapping[str, bytes]:
    """Those of transformers, by name."""
    return {}

"""Name the class that has the modules which an adapter adds, such as a classifier."""

import re
from collections.abc import Sequence
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.adapters import Adapter
from streamvit.dialects.configs import Config
from streamvit.dialects.names import bare
from streamvit.errors import listing
from streamvit.ledger import Ledger

_ENDING = re.compile(r"(For[A-Z]\w+|(Model)?(With)?LMHead(Model)?|Model)\Z")
_CLASS = re.compile(r"[A-Z]\w{0,99}")


def with_class_for(
    added: Sequence[str], source: Checkpoint, adapter: Adapter, ledger: Ledger
) -> Checkpoint:
    """Name the class that has the added tensors, which the base's class would pass over."""
    config = source.side_files.config
    if not (added and (own := _stated(config))):
        return source
    trained = _trained(own, config, adapter)
    has_task = adapter.training.task and own.endswith(adapter.training.task)
    if not _CLASS.fullmatch(trained) or (trained == own and not has_task):
        ledger.doubt(
            "unknown-class",
            f"The base lacks {listing(added)}, and {adapter} does not name a class that has them. "
            f"The config still names {own[:100]}, which would pass over them.",
        )
        return source
    if trained == own:
        return source
    ledger.note(f"The config names {trained}, which has {listing(added)} of {adapter}.")
    tensors = []
    for tensor in source.tensors:
        if trained.endswith("Classification") and bare(tensor.name).startswith("lm_head."):
            ledger.drop(tensor, "the adapter's classifier takes its place")
        else:
            tensors.append(tensor)
    side = source.side_files.edited(lambda config: {**config, "architectures": [trained]})
    return replace(source, tensors=tensors, side_files=side)


def _stated(config: Config) -> str:
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return ""


def _trained(own: str, config: Config, adapter: Adapter) -> str:
    """Name the class that was trained. peft notes either its task or, without one, its name."""
    if not adapter.training.task:
        return adapter.training.model_class
    stem = _ENDING.sub("", own)
    # As Gemma3TextForSequenceClassification, which goes with Gemma3ForCausalLM.
    is_text = str(config.get("model_type")).endswith("_text") and not stem.endswith("Text")
    return stem + "Text" * is_text + adapter.training.task

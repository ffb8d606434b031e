"""Open a source, and take it through the steps in their order."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.added import open_added
from streamvit.checkpoint.source import open_source
from streamvit.io.remote.paths import Location
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.steps.dequantize import dequantize, drop_leftover_settings
from streamvit.steps.detect import detect
from streamvit.steps.gguf_source import follow_architecture
from streamvit.steps.llava import add_sources
from streamvit.steps.llava.image_token import add_image_token
from streamvit.steps.lora import merge_lora
from streamvit.steps.select import select
from streamvit.steps.ties import tie
from streamvit.steps.translate import translate
from streamvit.tokenizer import conversation

Step = Callable[[Checkpoint, Options, Ledger], Checkpoint]

STEPS: tuple[Step, ...] = (
    dequantize,
    add_sources,
    follow_architecture,
    merge_lora,
    add_image_token,
    select,
    drop_leftover_settings,
    tie,
    detect,
    translate,
)


def open_checkpoint(
    given: Location | Mapping[str, Any], options: Options, ledger: Ledger
) -> Checkpoint:
    """Open the source with the side files of --config, and the further sources of --add."""
    source = open_source(given, options.key, ledger, options.config)
    side = conversation.over_supplied(source.side_files, ledger)
    return replace(source, side_files=side, added=[open_added(at, ledger) for at in options.add])


def through_steps(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Take a checkpoint through every step. No weight moves, and no stage has started yet."""
    checkpoint = replace(checkpoint, target=options.target)
    with ledger.citing_doubts():
        for step in STEPS:
            checkpoint = step(checkpoint, options, ledger)
    return checkpoint

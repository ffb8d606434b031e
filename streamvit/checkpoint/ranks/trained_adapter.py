"""An adapter of peft's that lies in a trainer's ranks, with its config beside them."""

import re
from dataclasses import replace

from streamvit.checkpoint.adapter_names import has_adapter
from streamvit.checkpoint.ranks.series import Whole
from streamvit.checkpoint.side_files import ADAPTER_CONFIG
from streamvit.io.remote.paths import is_listed

STEM = "adapter_model"  # Of the file that peft would have saved it in.

# In memory a parameter's name also has its adapter's, and peft passes over such a name in a file.
_OWN_NAME = re.compile(
    r"\.modules_to_save\.default(?=\.)|(?<=\.lora_magnitude_vector)\.default\.weight\Z"
    r"|\.default(?=(\.weight|\.bias)?\Z)"
)


def as_peft_saves(whole: Whole) -> Whole | None:
    """Give an adapter's tensors the names that they have in peft's own file. None for a model."""
    # The config is no proof: it may lie beside a merged model.
    has_config = whole.model_folder and is_listed(whole.model_folder / ADAPTER_CONFIG)
    if not (has_config and has_adapter(".".join(entry.keys) for entry in whole.entries)):
        return None
    entries = [
        replace(entry, keys=tuple(_OWN_NAME.sub("", key) for key in entry.keys))
        for entry in whole.entries
    ]
    return replace(whole, entries=entries)

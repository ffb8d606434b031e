"""The names under which the GGUF target still imports the tokenizer."""

from collections.abc import Set

from streamvit.checkpoint.side_files import SideFiles
from streamvit.tokenizer.entry import Tokenizer
from streamvit.tokenizer.generation import sampling_keys
from streamvit.tokenizer.templates import Templates
from streamvit.tokenizer.to_gguf import keys_of as for_gguf

__all__ = ["chat_templates", "for_gguf", "sampling_keys", "stop_ids"]


def chat_templates(side: SideFiles) -> Templates:
    return Tokenizer(side).chat_templates


def stop_ids(side: SideFiles) -> Set[int]:
    return Tokenizer(side).stop_ids

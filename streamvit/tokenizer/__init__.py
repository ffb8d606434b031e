"""A tokenizer, from the files of transformers to GGUF's metadata and back."""

from streamvit.tokenizer.from_gguf import for_folder
from streamvit.tokenizer.generation import sampling_keys
from streamvit.tokenizer.stops import stop_ids
from streamvit.tokenizer.templates import chat_templates
from streamvit.tokenizer.to_gguf import for_gguf

__all__ = ["chat_templates", "for_folder", "for_gguf", "sampling_keys", "stop_ids"]

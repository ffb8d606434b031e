"""A tokenizer, from the files of transformers to GGUF's metadata and back."""

from streamvit.checkpoint.vocabulary.from_gguf import for_folder
from streamvit.checkpoint.vocabulary.generation import sampling_keys
from streamvit.checkpoint.vocabulary.stops import stop_ids
from streamvit.checkpoint.vocabulary.templates import chat_templates
from streamvit.checkpoint.vocabulary.to_gguf import for_gguf

__all__ = ["chat_templates", "for_folder", "for_gguf", "sampling_keys", "stop_ids"]

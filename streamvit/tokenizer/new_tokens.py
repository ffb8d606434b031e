"""The name under which steps/llava still imports this."""

from streamvit.tokenizer.added_tokens import with_special_tokens

__all__ = ["with_special_tokens"]

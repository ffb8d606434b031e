"""Where a config says whether the head is tied to the embedding."""

from streamvit.dialects.configs import Config, model_types
from streamvit.dialects.configs.template import Field, overlaid

TIED = "tie_word_embeddings"
_OTHER_FIELDS = ("tied_embeddings", "tied")  # In Meta's params.json, and in a GGUF's settings.


def stating(config: Config, *, is_tied: bool) -> Config:
    """State the tie in every place of a config where a loader looks for it."""
    own: list[Field] = [(key,) for key in _OTHER_FIELDS if key in config]
    paths = own or [(*path, TIED) for path in model_types.language_nodes(config)]
    return overlaid(config, dict.fromkeys(paths, is_tied))

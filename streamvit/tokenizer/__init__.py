"""A model's tokenizer: its tokens, templates and stop tokens, whatever files they come from.

`tokenizer_json`, `tokenizer_model` and `from_gguf` each read a `Vocabulary`. `to_folder` writes one
for transformers, and `targets.gguf.vocabulary` for llama.cpp.
"""

from dataclasses import dataclass
from functools import cached_property

from streamvit.checkpoint.side_files import SideFiles
from streamvit.tokenizer import added_tokens, from_gguf, stops, templates
from streamvit.tokenizer.tokens import unless_damaged
from streamvit.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Tokenizer:
    """The tokenizer that a loader would find in these files or keys. Nothing is read unasked."""

    side: SideFiles

    @property
    def file(self) -> str | None:
        """The name of the file that has its tokens, or None if only a GGUF's keys may have them."""
        return added_tokens.vocabulary_file(self.side)

    @cached_property
    def chat_templates(self) -> templates.Templates:
        """The templates that a folder's loader or llama.cpp takes. A damaged file has none."""
        with unless_damaged():
            return templates.in_files(self.side) or templates.in_metadata(self.side.metadata)
        return {}

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The ids at which a folder's loaders or llama.cpp stop. A damaged file gives none."""
        side, is_in_keys = self.side, bool(self.side.metadata) and not self.file
        found = stops.in_llama_cpp(side.metadata) if is_in_keys else set()
        with unless_damaged():
            stated = stops.ids_in(side.document(stops.GENERATION), stops.FIELD)
            found.update(stated if is_in_keys else stops.in_generate(side))
        with unless_damaged():
            if (eos := added_tokens.id_of(side, "eos_token")) is not None:
                found.add(eos)
        return frozenset(found)

    def read_vocabulary(self) -> Vocabulary | None:
        """Read the tokens and rules, if there are any. They are large, so they are not kept."""
        name, side = self.file, self.side
        return added_tokens.vocabulary_in(name, side) if name else from_gguf.read(side.metadata)

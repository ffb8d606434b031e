"""A model's tokenizer: its tokens, templates and stop tokens, whatever files they come from.

`tokenizer_json`, `tokenizer_model` and `from_gguf` each read a `Vocabulary`. `to_folder` writes one
for transformers, and `targets.gguf.vocabulary` for llama.cpp.
"""

from dataclasses import dataclass
from functools import cached_property

from streamvit.checkpoint.side_files import SideFiles
from streamvit.io.files import File
from streamvit.tokenizer import (
    added_tokens,
    from_gguf,
    stops,
    templates,
    tokenizer_json,
    tokenizer_model,
)
from streamvit.tokenizer.added_tokens import CONFIG, JSON, SENTENCEPIECE
from streamvit.tokenizer.tokens import NoEqualError, Vocabulary, reading, unless_damaged

_READERS = {JSON: tokenizer_json.read, SENTENCEPIECE: tokenizer_model.read}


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
        """Read all its tokens and rules, if it has any. They are large, so they are not kept."""
        if (name := self.file) is None:
            return from_gguf.read(self.side.metadata)
        if name not in _READERS:
            raise NoEqualError(
                f"The source has its tokenizer only as {name}, and a GGUF is made from {JSON} or "
                f"{SENTENCEPIECE}. Load it with transformers' AutoTokenizer, and write it into the "
                "same folder with save_pretrained."
            )
        path = self.side.entries[name]
        vocabulary = _READERS[name](File.at(path))
        with reading(f"The {CONFIG} beside {path}, or a file that goes with it,"):
            return added_tokens.completed(vocabulary, self.side)

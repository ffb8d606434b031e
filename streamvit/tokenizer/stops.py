"""The tokens at which generation stops. transformers goes by a list, llama.cpp also by spelling."""

from typing import Any

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.formats.gguf import Items, Metadata
from streamvit.tokenizer.from_gguf import KEY, id_in

GENERATION = "generation_config.json"
FIELD = "eos_token_id"

# As in llama.cpp b9222's src/llama-vocab.cpp.
_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("</s>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
}
# The tokens of these roles stop it too. Where no key gives one, it looks for these spellings.
_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# Beside any of the sets of others, each of these means something else and stops nothing.
_EXCEPTIONS = {
    "<|end|>": [{a, b} for a in ("<|return|>", "<|flush|>") for b in ("<|call|>", "<|calls|>")],
    "</s>": [{"<|tool_response>"}],
}
_USUAL_EOS = {"llama": 2, "gpt2": 11, "t5": 1}  # By the kind of tokenizer.
_SOUGHT = {text.encode() for text in _SPELLINGS.union(*_ROLES.values())}


def in_generate(side: SideFiles) -> list[int]:
    """List the ids at which transformers' `generate` stops, which never asks the tokenizer."""
    return ids_in(side.document(GENERATION), FIELD) or ids_in(side.config, FIELD)


def ids_in(config: Config, key: str) -> list[int]:
    """List the ids that a config gives in this field, or else its language model's config."""
    inner = config.get("text_config")
    given = config.get(key)
    if given is None and isinstance(inner, dict):
        given = inner.get(key)
    listed: list[Any] = given if isinstance(given, list) else [given]
    numbers = (n for n in listed if type(n) in (int, float))
    return [int(n) for n in numbers if n >= 0 and n % 1 == 0]


def in_llama_cpp(metadata: Metadata) -> set[int]:
    """Find the ids that llama.cpp takes for the end of generation, in a file with these keys."""
    tokens, kind = metadata.get(f"{KEY}tokens"), str(metadata.get(f"{KEY}model"))
    if kind in ("none", "no_vocab") or not (isinstance(tokens, Items) and tokens.are_texts):
        return set()
    ids = {text.decode(): n for n, text in enumerate(tokens.texts()) if text in _SOUGHT}
    stops = {ids[text] for text in ids.keys() & _SPELLINGS}
    for role, spellings in _ROLES.items():
        usual = _USUAL_EOS.get(kind) if role == "eos" else None
        offers = (id_in(metadata, role), *map(ids.get, spellings), usual)
        stops.update([number for number in offers if number is not None][:1])
    idle = (text for text, sets in _EXCEPTIONS.items() if any(each <= ids.keys() for each in sets))
    return stops - {ids.get(text) for text in idle}


def is_spelled_as_one(text: bytes) -> bool:
    return text in _SOUGHT and text.decode() in _SPELLINGS

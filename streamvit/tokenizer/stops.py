"""The tokens at which generation stops. transformers goes by a list, llama.cpp also by spelling."""

from typing import Any

from streamvit.checkpoint.side_files import Config, SideFiles
from streamvit.errors import listing
from streamvit.formats.gguf import Items, Metadata
from streamvit.ledger import Ledger
from streamvit.tokenizer import special
from streamvit.tokenizer.tokens import KEY, id_in, unless_damaged

GENERATION = "generation_config.json"
FIELD = "eos_token_id"

# As in llama.cpp b9222's llama-vocab.cpp.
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
# Free for any token. llama.cpp itself puts the second at the end of a turn, so that comes last.
_SPARE_ROLES = ("eom", "eot")
_USUAL_EOS = {"llama": 2, "gpt2": 11, "t5": 1}  # By the kind of tokenizer.
_SOUGHT = {text.encode() for text in _SPELLINGS.union(*_ROLES.values())}


def stop_ids(side: SideFiles) -> set[int]:
    """The ids at which a folder's loaders or llama.cpp stop. A damaged file gives none."""
    is_gguf = bool(side.metadata) and not special.vocabulary_file(side)
    found = in_llama_cpp(side.metadata) if is_gguf else set()
    with unless_damaged():
        found.update(ids_in(side.document(GENERATION), FIELD) if is_gguf else in_generate(side))
    with unless_damaged():
        if (eos := special.number_of(side, "eos_token")) is not None:
            found.add(eos)
    return found


def in_generate(side: SideFiles) -> list[int]:
    """The ids at which transformers' `generate` stops, which never asks the tokenizer."""
    return ids_in(side.document(GENERATION), FIELD) or ids_in(side.config, FIELD)


def ids_in(config: Config, key: str) -> list[int]:
    """The one id or the several that a config gives in this field, or else its language model's."""
    inner = config.get("text_config")
    given = config.get(key)
    if given is None and isinstance(inner, dict):
        given = inner.get(key)
    listed: list[Any] = given if isinstance(given, list) else [given]
    numbers = (n for n in listed if type(n) in (int, float))
    return [int(n) for n in numbers if n >= 0 and n % 1 == 0]


def in_llama_cpp(metadata: Metadata) -> set[int]:
    """The ids that llama.cpp takes for the end of generation, in a file with these keys."""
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


def further_keys(keys: Metadata, wanted: set[int], ledger: Ledger) -> Metadata:
    """The keys to add to a tokenizer's, for llama.cpp to stop at all the `wanted` ids."""
    tokens = keys.get(f"{KEY}tokens")
    count = tokens.count if isinstance(tokens, Items) else 0
    for number in (each for each in wanted if each >= count):
        ledger.omit("stop token", number, "the GGUF has no such token")
    if not (missing := sorted(each for each in wanted - in_llama_cpp(keys) if each < count)):
        return {}
    spare = (f"{KEY}{role}_token_id" for role in _SPARE_ROLES if id_in(keys, role) is None)
    further = dict(zip(spare, missing, strict=False))
    if lost := sorted(set(missing) - in_llama_cpp({**keys, **further})):
        for number in lost:
            ledger.omit("stop token", number, "a GGUF has no key left for it")
        ledger.doubt(
            "other-stops",
            f"llama.cpp would not stop at the ids {listing(map(str, lost))}, as the source does. A "
            "GGUF has keys for three stop tokens, beside those that llama.cpp knows by spelling.",
        )
    return further

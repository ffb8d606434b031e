"""Phi-3's turn tokens take up the white space that follows them, and no key of a GGUF says so.

llama.cpp's src/llama-vocab.cpp goes by the model's name, which so belongs to the tokenizer.
"""

import re
from collections.abc import Set

from streamvit.errors import listing
from streamvit.formats.gguf import Metadata
from streamvit.ledger import Ledger
from streamvit.tokenizer.tokens import ADDED, Tokens

NAME = "general.name"

_MARK = re.compile("(phi)-?(3)", re.IGNORECASE)
# Under such a name every added token strips but for these, and the file must have all four.
_STRIPS = {b"</s>": True, b"<unk>": False, b"<s>": False, b"<|endoftext|>": False}


def in_llama_cpp(metadata: Metadata, tokens: Tokens) -> set[int]:
    """Find the ids of the tokens that strip in a file with these keys."""
    return _under_the_mark(tokens) if _MARK.search(str(metadata.get(NAME))) else set()


def _under_the_mark(tokens: Tokens) -> set[int]:
    if sum(text in _STRIPS for text in tokens) < len(_STRIPS):
        return set()
    pairs = enumerate(zip(tokens, tokens.kinds, strict=True))
    return {number for number, (text, kind) in pairs if _STRIPS.get(text, kind in ADDED)}


def name_for(wanted: Set[int], tokens: Tokens, chat: bytes, name: str, ledger: Ledger) -> str:
    """Alter a name so that llama.cpp comes closest to stripping after the `wanted` tokens.

    The tokens that the `chat` templates use count first.
    """

    def cost(stripping: Set[int]) -> tuple[int, int]:
        wrong = stripping ^ wanted
        return sum(tokens[number] in chat for number in wrong), len(wrong)

    chosen = min(set[int](), _under_the_mark(tokens) if wanted else set(), key=cost)
    if wrong := listing(tokens[n].decode(errors="replace") for n in sorted(chosen ^ wanted)):
        ledger.warn(
            f"No GGUF makes llama.cpp follow the rstrip of {wrong}, so white space after these "
            "tokens gets other ids."
        )
    if not chosen:
        return _MARK.sub(r"\1 \2", name)
    return name if _MARK.search(name) else f"{name} (Phi-3's tokenizer)" if name else "Phi-3"

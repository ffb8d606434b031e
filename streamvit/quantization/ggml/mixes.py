"""Which type each matrix gets under --quantize.

These are the choices of llama_tensor_get_type_impl and tensor_type_fallback, in llama.cpp's
src/llama-quant.cpp.
"""

import re
from dataclasses import dataclass

from streamvit.models.model import Facts
from streamvit.tensor.block_types import BLOCK_TYPES, BlockType


@dataclass(frozen=True)
class Mix:
    usual: str
    file_type: int  # Its number in the metadata: a llama_ftype of include/llama.h.
    size: str = ""  # "s" or "m": how many of the sensitive matrices get more bits.


MIXES = {
    "q8_0": Mix("q8_0", 7),
    "q6_k": Mix("q6_k", 18),
    "q5_k_m": Mix("q5_k", 17, "m"),
    "q5_k_s": Mix("q5_k", 16, "s"),
    "q5_0": Mix("q5_0", 8),
    "q4_k_m": Mix("q4_k", 15, "m"),
    "q4_k_s": Mix("q4_k", 14, "s"),
    "q4_0": Mix("q4_0", 2),
}
# For rows that are no multiple of a K-quant's 256 values.
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def type_of(name: str, columns: int, mix: Mix, facts: Facts, *, is_head: bool) -> BlockType | None:
    """Choose a matrix's type by the language model's `facts`. None if its rows fit no block."""
    if is_head:
        wanted = "q8_0" if mix.usual == "q8_0" else "q6_k"
    elif found := re.fullmatch(r"blk\.(\d+)\.(\w+?)(_exps)?\.weight", name):
        wanted = _in_a_block(int(found[1]), found[2], mix, facts)
    else:
        wanted = mix.usual
    choices = (BLOCK_TYPES[each] for each in (wanted, _FALLBACKS.get(wanted, wanted)))
    return next((each for each in choices if columns % each.values == 0), None)


def _in_a_block(block: int, role: str, mix: Mix, facts: Facts) -> str:
    depth, is_value = facts["depth"], role in ("attn_v", "attn_qkv")
    if facts.get("experts") == 8:
        if is_value or role == "attn_k":
            return "q8_0"
        if role == "attn_output" and mix.usual == "q4_k":
            return "q5_k"
    is_sensitive = not depth // 8 <= block < 7 * depth // 8 or (block - depth // 8) % 3 == 2
    if mix.size == "m" and is_sensitive and (is_value or role == "ffn_down"):
        return "q6_k"
    if mix.usual == "q4_k":
        is_early = block < 4 if is_value else role == "ffn_down" and block < depth // 8
        if (mix.size == "s" and is_early) or (is_value and _is_70b(facts)):
            return "q5_k"
    return mix.usual


def _is_70b(facts: Facts) -> bool:
    """Does llama.cpp take it for a 70B? See its src/models/llama.cpp and qwen2.cpp."""
    if facts["depth"] != 80:
        return False
    is_grouped = facts.get("key_heads") not in (None, facts["heads"])
    return facts["gguf_architecture"] in (("qwen2", "llama") if is_grouped else ("qwen2",))

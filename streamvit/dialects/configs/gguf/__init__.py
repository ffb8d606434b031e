"""GGUF's metadata, which takes the place of a config: a module to write each part, and one to read.

Here it is plain data by key. A list of floats whose key ends in `.weight` is stored as a tensor.
"""

from typing import Any, NoReturn

from streamvit.dialects.settings import objection
from streamvit.errors import Error

Keys = dict[str, Any]

ARCHITECTURE = "general.architecture"
CAUSAL = "attention.causal"  # It is false in some embedding models.

# By key, after the architecture's name and a dot: the field in a config of transformers.
FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
# Of each Gemma: after how many blocks one sees the whole text, and the depth of its 27B model.
GEMMAS = {"gemma2": (2, 46), "gemma3": (6, 62)}


def query_scalar(architecture: str, depth: int, width: int, heads: int, head_width: int) -> int:
    """llama.cpp has no key for Gemma's query_pre_attn_scalar, and goes by the model's size."""
    return width // heads if depth == GEMMAS[architecture][1] else head_width


def layer_types(period: int, depth: int) -> list[str]:
    return [f"{'sliding' if (block + 1) % period else 'full'}_attention" for block in range(depth)]


def refuse(setting: str, value: object) -> NoReturn:
    raise Error(objection("llama.cpp", f"{setting} of {value!r:.100}"))

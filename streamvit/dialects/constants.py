"""The tensors that a table can ask for by name, where no rule could describe them."""

from collections.abc import Callable, Mapping

from streamvit.deferred import np
from streamvit.dialects.model import Facts
from streamvit.dtypes import DType
from streamvit.errors import Error
from streamvit.lazy import computed
from streamvit.lazy.arrays import Array

_FLASH_HEAD_WIDTHS = (8, 16, 32, 64, 128)


def _batch_of_zero_tokens(facts: Facts, dtype: DType) -> Array:
    return computed.filled(0, dtype, (facts["batch"], 1, facts["width"]))


def _flash_attention_offsets(facts: Facts, dtype: DType) -> Array | None:
    """Where each image's tokens start, if AITemplate chooses flash attention.

    It is an error to give AITemplate a constant that it does not use.
    """
    batch, tokens = facts["batch"], facts["sequence"]
    if tokens % 2 == 0:
        if tokens >= 512 and batch <= 2:
            return None
        if "heads" not in facts:
            raise Error(
                f"With {tokens} tokens, AITemplate's constants depend on the number of heads, "
                "which the weights do not show. Give it with --heads."
            )
        if facts["head_width"] not in _FLASH_HEAD_WIDTHS:
            return None
    if batch * tokens >= 1 << 31:
        raise Error(f"A batch of {batch} has too many tokens for 32 bits. Choose a smaller one.")
    return computed.held(np.arange(batch + 1, dtype=np.int32) * tokens)


# From the model's facts and the dtype of its weights. None where the target wants no such tensor.
OPERATIONS: Mapping[str, Callable[[Facts, DType], Array | None]] = {
    "batch-of-zero-tokens": _batch_of_zero_tokens,
    "flash-attention-offsets": _flash_attention_offsets,
}

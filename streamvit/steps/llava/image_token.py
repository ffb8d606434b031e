"""LLaVA's authors mark an image with the id -200. transformers needs a token, and rows for it."""

from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs import llava_original
from streamvit.errors import DamagedError
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Flattened, Joined, Strided, as_type
from streamvit.tensor.dtypes import CASTABLE
from streamvit.tensor.sums import column_means
from streamvit.tokenizer import added_tokens

_TABLES = ("model.embed_tokens.weight", "lm_head.weight")
_TOKENS = {"image_token": "<image>", "pad_token": "<pad>"}
_MULTIPLE = 64  # As in the conversions that transformers publishes.


def add_image_token(source: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Give a LLaVA of its authors the token <image>. If that fails, the hf dialect doubts it."""
    side, is_whole = source.side_files, not (options.part or options.only or options.drop)
    is_llava = any(each.name.startswith("model.mm_projector.") for each in source.tensors)
    if not (is_llava and is_whole and options.is_for("hf")):
        return source
    tables = [each for each in source.tensors if each.name in _TABLES]
    rows = side.config.get("vocab_size", 32000)
    fit = (each.shape[:-1] == (rows,) and each.dtype in CASTABLE for each in tables)
    if not (tables and all(fit) and llava_original.recognise(side.config)):
        return source
    try:
        extended = added_tokens.with_special_tokens(side, _TOKENS, tables[0].shape[0])
    except DamagedError as error:
        ledger.warn(f"The tokenizer gets no image token. {error}")
        return source
    if extended is None:
        return source

    ids, files = extended
    needed = max(ids.values()) + 1
    size = tables[0].shape[0] if needed <= rows else -(-needed // _MULTIPLE) * _MULTIPLE
    fields = {
        llava_original.IMAGE_TOKEN: ids["<image>"],
        "pad_token_id": ids["<pad>"],
        "vocab_size": size,
    }
    ledger.note(
        f"<image> has the id {ids['<image>']} and <pad> {ids['<pad>']}, in tables of {size} rows."
    )
    tensors = [_grown(each, size) if each.name in _TABLES else each for each in source.tensors]
    side = side.writing(files).edited(lambda config: {**config, **fields})
    return replace(source, tensors=tensors, side_files=side)


def _grown(table: Tensor, size: int) -> Tensor:
    """Add rows that are the mean of the others, so that a new token is never the likeliest."""
    rows, width = table.shape
    if size == rows:
        return table
    mean = Flattened(as_type(column_means(table.array), table.dtype))
    new = Strided(mean, table.dtype, (size - rows, width), (0, 1))
    how = f"grown from {rows} to {size} rows, each new one the mean of the others"
    return table.altered(Joined((table.array, new), 0), how)

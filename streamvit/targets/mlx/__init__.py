"""The target for mlx-lm and mlx-vlm: a folder of safetensors, with a config that MLX follows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from streamvit.checkpoint import Checkpoint
from streamvit.errors import Error
from streamvit.formats import safetensors
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.output import Output, OutputFiles
from streamvit.quantization import mlx
from streamvit.targets import Target, plain
from streamvit.targets.mlx.config import adapted
from streamvit.tensor import Tensor
from streamvit.tensor.dtypes import CASTABLE, DType

_LEFT_IN_FLOATS = ("vision_", "multi_modal_projector.")


def cast(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Cast the floats as for any dialect, and refuse what MLX cannot load."""
    if checkpoint.fit and checkpoint.fit.model.absent:
        raise Error("MLX needs the whole model. For its text alone, use --part language.")
    if checkpoint.fit and not checkpoint.fit.table.config:
        raise Error("MLX needs a config, and the target's table gives none. Extend `mlx`.")
    floats = plain.cast(checkpoint, options, ledger).translated
    return replace(checkpoint, translated=map(_checked, floats))


def _checked(tensor: Tensor) -> Tensor:
    if tensor.dtype is DType.FLOAT64:
        raise Error(f"{tensor.origin!r} is float64, which MLX lacks. Add --dtype float32.")
    return tensor


def _is_a_layer(tensor: Tensor) -> bool:
    """Is it one of those that mlx-lm's and mlx-vlm's converters quantize?"""
    is_matrix = len(tensor.shape) > 1 and tensor.dtype in CASTABLE
    return is_matrix and not tensor.name.startswith(_LEFT_IN_FLOATS)


def lay_out(
    checkpoint: Checkpoint,
    tensors: Sequence[Tensor],
    output: Output,
    options: Options,
    ledger: Ledger,
) -> OutputFiles:
    """Lay out a plain folder, with a config in the form that MLX's classes read."""
    is_tied = bool(checkpoint.fit and checkpoint.fit.omits_head)
    for_mlx = partial(adapted, ledger=ledger, is_tied=is_tied)
    return plain.lay_out(checkpoint, tensors, _marked(output, ledger), options, ledger, for_mlx)


def _marked(output: Output, ledger: Ledger) -> Output:
    """Mark the files as MLX marks its own, so that no loader takes their tensors for torch's."""
    if not (output.has_shards and output.format is safetensors.FORMAT):
        ledger.warn(
            "MLX loads only a folder of safetensors with its config. For that, end the output's "
            "name with a slash, and leave --format out."
        )
    if output.format is not safetensors.FORMAT:
        return output
    with_mark = partial(safetensors.lay_out, library="mlx")
    return replace(output, writer=replace(safetensors.FORMAT, lay_out=with_mark))


TARGET = Target(
    cast, lay_out, runtime="MLX", schemes=mlx.WRITTEN, takes_quantized=_is_a_layer, ties_heads=True
)

"""The target for mlx-lm and mlx-vlm: a folder of safetensors, with a config that MLX follows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs import Config
from streamvit.errors import Error
from streamvit.formats import safetensors
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.output import Output, OutputFiles
from streamvit.quantization import mlx
from streamvit.targets import Target, plain
from streamvit.targets.mlx.config import adapted
from streamvit.tensor import Tensor, finite
from streamvit.tensor.dtypes import CASTABLE, DType

_LEFT_IN_FLOATS = ("vision_", "multi_modal_projector.")
_ROUTER, _ROUTER_BITS = ".mlp.gate", 8  # Qwen3-MoE's. Mixtral's is as any other layer.


def finish(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Cast the tensors, and quantize the layers that mlx-lm's and mlx-vlm's converters choose."""
    if checkpoint.fit and checkpoint.fit.model.absent:
        raise Error("MLX needs the whole model. For its text alone, use --part language.")
    floats = plain.finish(checkpoint, options, ledger).translated
    return replace(checkpoint, translated=_stored(floats, options, ledger))


def _stored(tensors: Iterable[Tensor], options: Options, ledger: Ledger) -> Iterator[Tensor]:
    for tensor in tensors:
        if tensor.dtype is DType.FLOAT64:
            raise Error(f"{tensor.origin!r} is float64, which MLX lacks. Add --dtype float32.")
        if not options.quantize:
            yield tensor
        elif not _is_a_layer(tensor) or tensor.name in ledger.kept_unmapped:
            yield finite.checked(tensor)
        elif tensor.shape[-1] % mlx.GROUP:
            ledger.note(f"Matrices whose rows are no multiple of {mlx.GROUP} stay in floats.")
            yield finite.checked(tensor)
        else:
            is_router = tensor.name.endswith(f"{_ROUTER}.weight")
            bits = _ROUTER_BITS if is_router else mlx.TYPES[options.quantize]
            yield from mlx.quantized(tensor, bits)


def _is_a_layer(tensor: Tensor) -> bool:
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

    def for_mlx(given: Config) -> Config:
        is_tied = bool(checkpoint.fit and checkpoint.fit.omits_head)
        config = adapted(given, ledger, is_tied=is_tied)
        if options.quantize:
            settings = _quantization(tensors, mlx.TYPES[options.quantize])
            config |= {"quantization": settings, "quantization_config": settings}
        return config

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


def _quantization(tensors: Sequence[Tensor], bits: int) -> Config:
    scales = (tensor.name for tensor in tensors if f"{_ROUTER}.scales" in tensor.name)
    router = {"group_size": mlx.GROUP, "bits": _ROUTER_BITS}
    own = {name.removesuffix(".scales"): router for name in scales}
    return {"group_size": mlx.GROUP, "bits": bits, "mode": "affine", **own}


TARGET = Target(finish, lay_out, runtime="MLX", schemes=mlx.TYPES, ties_heads=True)

"""What MLX needs beyond its table: the last stage, and a config that fits its tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from streamvit.dialects.configs import Config, Configs, mlx
from streamvit.dialects.fit import Fit
from streamvit.errors import Error
from streamvit.formats import safetensors
from streamvit.jobs.options import MLX_TYPES, Options
from streamvit.jobs.output import Output
from streamvit.ledger import Ledger
from streamvit.tensor import Tensor, affine, finite
from streamvit.tensor.dtypes import CASTABLE, DType

TARGET = "mlx"

_HEAD = "lm_head.weight"
_LEFT_IN_FLOATS = ("vision_", "multi_modal_projector.")
_ROUTER, _ROUTER_BITS = ".mlp.gate", 8  # Qwen3-MoE's. Mixtral's is as any other layer.


def marked(output: Output, ledger: Ledger) -> Output:
    """As MLX's own files are, so that no loader takes their tensors for torch's."""
    if not (output.has_shards and output.format is safetensors.FORMAT):
        ledger.warn(
            "MLX loads only a folder of safetensors with its config. For that, end the output's "
            "name with a slash, and leave --format out."
        )
    if output.format is not safetensors.FORMAT:
        return output
    lay_out = partial(safetensors.lay_out, library=TARGET)
    return replace(output, writer=replace(safetensors.FORMAT, lay_out=lay_out))


def for_mlx(
    tensors: Iterable[Tensor], fit: Fit, options: Options, ledger: Ledger
) -> Iterator[Tensor]:
    """The tensors that MLX's class has, with the layers quantised that its converters choose."""
    if fit.model.absent:
        raise Error("MLX needs the whole model. For its text alone, use --part language.")
    for tensor in tensors:
        if tensor.dtype is DType.FLOAT64:
            raise Error(f"{tensor.origin!r} is float64, which MLX lacks. Add --dtype float32.")
        if not options.quantize:
            yield tensor
        elif not _is_a_layer(tensor) or tensor.name in ledger.kept_unmapped:
            yield finite.checked(tensor)
        elif tensor.shape[-1] % affine.GROUP:
            ledger.note(f"Matrices whose rows are no multiple of {affine.GROUP} stay in floats.")
            yield finite.checked(tensor)
        else:
            is_router = tensor.name.endswith(f"{_ROUTER}.weight")
            bits = _ROUTER_BITS if is_router else MLX_TYPES[options.quantize]
            yield from affine.quantised(tensor, bits)


def _is_a_layer(tensor: Tensor) -> bool:
    is_matrix = len(tensor.shape) > 1 and tensor.dtype in CASTABLE
    return is_matrix and not tensor.name.startswith(_LEFT_IN_FLOATS)


def configured(configs: Configs, options: Options, ledger: Ledger) -> Configs:
    """For the tensors that the ledger has as written."""
    if "config.json" not in configs:
        return configs
    names = [tensor.name for tensor in ledger.written]
    is_tied = not any(name.endswith(_HEAD) for name in names)
    config = mlx.adapted(configs["config.json"], ledger, is_tied=is_tied)
    if options.quantize:
        settings = _quantisation(names, MLX_TYPES[options.quantize])
        config |= {"quantization": settings, "quantization_config": settings}
    return {**configs, "config.json": config}


def _quantisation(names: Sequence[str], bits: int) -> Config:
    routers = (name.removesuffix(".scales") for name in names if f"{_ROUTER}.scales" in name)
    own = {name: {"group_size": affine.GROUP, "bits": _ROUTER_BITS} for name in routers}
    return {"group_size": affine.GROUP, "bits": bits, "mode": "affine", **own}

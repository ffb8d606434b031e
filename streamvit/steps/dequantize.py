"""Give a quantized source floats for weights, and the config of such a model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.checkpoint.side_files import Config
from streamvit.errors import Error, UsageError, listing
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.quantization import layers, recognition, settings
from streamvit.quantization.ggml import blocks
from streamvit.quantization.quantizers import QUANTIZERS, Parts
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import Array, as_type
from streamvit.tensor.dtypes import DType, commonest_float
from streamvit.tensor.equality import are_equal
from streamvit.tensor.in_memory import filled

_OF_ACTIVATIONS = re.compile(
    r"(.*\.)?((input|output|activation|kv|[qkv])_(global_)?(scale(_ub)?|zero_point))"
)
_STRAY = re.compile(r".*(\.scales|_scale_inv|weight_scale\w*|weight_g_idx|pre_quant_scale)")
# These keep a layer as [in, out], and a quantizer puts one of [out, in] in its place.
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")


def dequantize(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Turn the quantized weights of the source and of those added into floats, if that is asked."""
    sources = [checkpoint, *checkpoint.added]
    if options.dequantize:
        results = [in_floats(each, options.output_dtype, ledger) for each in sources]
        if not any(results):
            ledger.warn(
                f"--dequantize does nothing, since {checkpoint.name} has no quantized weights."
            )
        sources = [result or source for result, source in zip(results, sources, strict=True)]
    for source in sources:  # No other format can say what the bytes of a GGUF's blocks mean.
        if tensor := next((each for each in source.tensors if each.blocks), None):
            raise UsageError(
                f"{source.name} holds quantized weights, such as {tensor.name!r}. Add --dequantize."
            )
    return replace(sources[0], added=sources[1:])


def in_floats(source: Checkpoint, dtype: DType | None, ledger: Ledger) -> Checkpoint | None:
    """Dequantize to `dtype`, or else to the other tensors' type. None if nothing is quantized."""
    if _has_only_settings(source) and not _step_at_run_time(source):
        return _without_settings(source, ledger)
    stated = settings.read(source.side_files)
    settings.check(source, stated, ledger)
    if (method := settings.method_of(stated)) == "mlx":
        stated = layers.with_each_of_mlx(source, stated, ledger)
    stored = {tensor.name: tensor for tensor in source.tensors}
    restored = {name: blocks.dequantized(each) for name, each in stored.items() if each.blocks}
    used = set(restored)
    for scheme in QUANTIZERS[method]:
        for stem in (each for each in map(scheme.stem_of, stored) if each is not None):
            parts = Parts(stem, stored)
            name = stem + scheme.ending
            array = _as_in_floats(name, scheme.restore(parts, stated), source.side_files.config)
            codes, *others = parts.used
            weight = codes.altered(array, f"dequantized from {scheme.name}")
            restored[codes.name] = replace(weight, name=name)
            ledger.merge(others, codes)
            used.update(each.name for each in parts.used)

    plain = {name: each for name, each in stored.items() if name not in used}
    if restored or stated:
        for name in [*filter(_OF_ACTIVATIONS.fullmatch, plain)]:
            ledger.drop(plain.pop(name), "it is for quantizing activations")
            ledger.note("The output computes in floats, so the scales of activations are dropped.")
    _check_nothing_is_left(source, plain, restored)
    if not (restored or stated):
        return None
    for name in [*_idle_biases(restored.values(), plain, source.side_files.config)]:
        ledger.drop(plain.pop(name), "it is the quantizer's bias of zeros, which the model lacks")

    dtype = dtype or commonest_float(tensor.dtype for tensor in plain.values())
    floats = {
        key: replace(each, array=as_type(each.array, dtype)) for key, each in restored.items()
    }
    after = plain | floats
    side = settings.removed_from(source.side_files)
    return replace(
        source, tensors=[after[each] for each in stored if each in after], side_files=side
    )


def describe_as_floats(source: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Take a quantizer's settings out of the side files of a model that has only floats.

    A model that was loaded in 4 bits, merged and saved in floats keeps them. A loader would then
    demand that quantizer, and take the floats for its codes.
    """
    if not ((options.to_folder or source.target) and _has_only_settings(source)):
        return source
    if not (step := _step_at_run_time(source)):
        return _without_settings(source, ledger)
    if source.target and source.target.name != "hf":
        ledger.doubt(
            "quantizer-setting",
            f"{source.name} has {step}, which adds a step to the forward pass. streamvit cannot "
            f"give {source.target.name} that step.",
        )
    return source


def _step_at_run_time(source: Checkpoint) -> str | None:
    steps = map(settings.step_at_run_time, settings.each_of(source.side_files))
    return next(filter(None, steps), None)


def _without_settings(source: Checkpoint, ledger: Ledger) -> Checkpoint:
    ledger.note("The weights are floats, so the source's quantization_config is not carried over.")
    return replace(source, side_files=settings.removed_from(source.side_files))


def _has_only_settings(source: Checkpoint) -> bool:
    """Has it a quantizer's settings, and no sign of its storage? Positions and masks are none."""

    def is_a_sign(tensor: Tensor) -> bool:
        is_packed = "int" in tensor.dtype and tensor.dtype is not DType.INT64
        is_table = len(tensor.shape) > 1 and not tensor.name.endswith(("bias", "mask"))
        is_scale = _STRAY.fullmatch(tensor.name) or _OF_ACTIVATIONS.fullmatch(tensor.name)
        return bool(tensor.blocks or tensor.dtype.is_float8 or is_scale or (is_packed and is_table))

    return (
        settings.are_in(source.side_files)
        and not any(map(is_a_sign, source.tensors))
        and all(layer.is_adapter for layer in recognition.find_layers(source.tensors))
    )


def _idle_biases(
    weights: Iterable[Tensor], plain: Mapping[str, Tensor], config: Config
) -> Iterator[str]:
    """AutoGPTQ gives every layer a bias, which is zeros where the model has none."""
    stems = (weight.name.removesuffix(".weight") for weight in weights)
    biased = {stem: plain[f"{stem}.bias"] for stem in stems if f"{stem}.bias" in plain}
    language = layers.language_of(config) if biased else {}
    for stem, bias in biased.items():
        zeros = filled(0, bias.dtype, bias.shape)
        if layers.lacks_bias(stem, language) and are_equal(bias.array, zeros):
            yield bias.name


def _as_in_floats(name: str, array: Array, config: Config) -> Array:
    is_conv1d = config.get("model_type") in _WITH_CONV1D and _CONV1D.fullmatch(name)
    return array.permute((1, 0)) if is_conv1d and len(array.shape) == 2 else array


def _check_nothing_is_left(
    source: Checkpoint, plain: Mapping[str, Tensor], restored: Mapping[str, Tensor]
) -> None:
    """The config will say that all is floats, and a loader would pass over a scale in silence."""
    left = recognition.find_layers(plain.values(), lambda: source.side_files.config)
    if layer := next((each for each in left if not each.is_adapter), None):
        raise Error(
            f"{source.name} holds {layer.what}, such as {layer.tensors[0].name!r}, which streamvit "
            "cannot dequantize. GPTQ, AWQ, compressed-tensors and ModelOpt need the model's "
            "config, which --config can give. For any other, use the tool that made it."
        )
    weights = {each.name for each in restored.values()}
    modules = {name.removesuffix("weight") for name in weights if name.endswith(".weight")}

    def is_stray(name: str) -> bool:
        module, dot, last = name.rpartition(".")
        is_inside = (module + dot in modules and last != "bias") or module in weights
        return plain[name].dtype.is_float8 or (
            bool(restored) and bool(is_inside or _STRAY.fullmatch(name))
        )

    if stray := listing(filter(is_stray, plain), 3):
        raise Error(
            f"streamvit does not know how {stray} of {source.name} is applied. {settings.REMEDY}"
        )

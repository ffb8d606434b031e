"""Make a checkpoint of floats from a quantized one, whatever its scheme."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.dialects.configs import Config
from streamvit.errors import Error, listing
from streamvit.ledger import Ledger
from streamvit.quantization import Layer, Scheme, model_layers, recognition, settings
from streamvit.quantization.ggml import blocks
from streamvit.quantization.registry import READ
from streamvit.tensor import Tensor
from streamvit.tensor.arrays import as_type
from streamvit.tensor.dtypes import DType, commonest_float
from streamvit.tensor.equality import are_equal
from streamvit.tensor.in_memory import filled


def in_floats(source: Checkpoint, dtype: DType | None, ledger: Ledger) -> Checkpoint | None:
    """Dequantize to `dtype`, or else to the other tensors' type. None if nothing is quantized."""
    side = source.side_files
    if recognition.has_only_settings(source) and not settings.step_at_run_time(side):
        return without_settings(source, ledger)
    stated = settings.read(side)
    settings.check(source, stated, READ, ledger)
    stored = {tensor.name: tensor for tensor in source.tensors}
    plain, restored = dict(stored), {}  # Both by the names in the source.
    for scheme in READ[settings.method_of(stated)]:
        stated = scheme.complete(source, stated, ledger)
        for name in recognition.weights_in(source.tensors, scheme):
            layer = Layer(name, stored, stated)
            weight = _dequantized(layer, scheme, side.config)
            restored[layer.used[0].name] = weight
            ledger.merge(layer.used[1:], layer.used[0])
            for tensor in layer.used:
                plain.pop(tensor.name, None)

    if restored or stated:
        for name in [*filter(recognition.OF_ACTIVATIONS.fullmatch, plain)]:
            ledger.drop(plain.pop(name), "it is for quantizing activations")
            ledger.note("The output computes in floats, so the scales of activations are dropped.")
    _check_nothing_is_left(source, plain, restored)
    if not (restored or stated):
        return None
    for name in [*_idle_biases(restored.values(), plain, side.config)]:
        ledger.drop(plain.pop(name), "it is the quantizer's bias of zeros, which the model lacks")

    dtype = dtype or commonest_float(tensor.dtype for tensor in plain.values())
    for name, weight in restored.items():
        plain[name] = replace(weight, array=as_type(weight.array, dtype))
    tensors = [plain[name] for name in stored if name in plain]
    return replace(source, tensors=tensors, side_files=settings.removed_from(side))


def by_value(source: Checkpoint) -> Checkpoint:
    """Decode only the tensors that carry their quantized type, whose shape counts bytes."""
    return replace(source, tensors=[*map(blocks.dequantized, source.tensors)])


def without_settings(source: Checkpoint, ledger: Ledger) -> Checkpoint:
    """Take a quantizer's settings out of the side files of a model that has only floats."""
    ledger.note("The weights are floats, so the source's quantization_config is not carried over.")
    return replace(source, side_files=settings.removed_from(source.side_files))


def _dequantized(layer: Layer, scheme: Scheme, config: Config) -> Tensor:
    assert scheme.dequantize  # It is among those that are read.
    array, codes = scheme.dequantize(layer), layer.used[0]
    if len(array.shape) == 2 and model_layers.is_conv1d(layer.name, config):
        array = array.permute((1, 0))
    how = f"dequantized from {(codes.blocks or scheme).name}"
    return replace(codes.altered(array, how), name=layer.name, blocks=None)


def _idle_biases(
    weights: Iterable[Tensor], plain: Mapping[str, Tensor], config: Config
) -> Iterator[str]:
    """Name the biases of zeros that the model lacks. AutoGPTQ gives one to every layer."""
    stems = (weight.name.removesuffix(".weight") for weight in weights)
    biased = {stem: plain[f"{stem}.bias"] for stem in stems if f"{stem}.bias" in plain}
    language = model_layers.language_of(config) if biased else {}
    for stem, bias in biased.items():
        zeros = filled(0, bias.dtype, bias.shape)
        if model_layers.lacks_bias(stem, language) and are_equal(bias.array, zeros):
            yield bias.name


def _check_nothing_is_left(
    source: Checkpoint, plain: Mapping[str, Tensor], restored: Mapping[str, Tensor]
) -> None:
    """Refuse any leftover of quantizing, which a loader of floats would pass over in silence."""
    left = recognition.find_bundles(plain.values(), lambda: source.side_files.config)
    if bundle := next((each for each in left if not each.is_adapter), None):
        raise Error(
            f"{source.name} holds {bundle.what}, such as {bundle.tensors[0].name!r}, which "
            "streamvit cannot dequantize. GPTQ, AWQ, compressed-tensors and ModelOpt need the "
            "model's config, which --config can give. For any other, use the tool that made it."
        )
    weights = {each.name for each in restored.values()}
    modules = {name.removesuffix("weight") for name in weights if name.endswith(".weight")}

    def is_stray(name: str) -> bool:
        module, dot, last = name.rpartition(".")
        is_inside = (module + dot in modules and last != "bias") or module in weights
        return plain[name].dtype.is_float8 or (
            bool(restored) and (is_inside or recognition.is_marked(plain[name]))
        )

    if stray := listing(filter(is_stray, plain), 3):
        raise Error(
            f"streamvit does not know how {stray} of {source.name} is applied. {settings.REMEDY}"
        )

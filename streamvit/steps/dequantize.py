"""Give a quantized source floats for weights, and the config of such a model."""

from dataclasses import replace

from streamvit.checkpoint import Checkpoint
from streamvit.errors import UsageError
from streamvit.ledger import Ledger
from streamvit.options import Options
from streamvit.quantization import floats, recognition, settings


def dequantize(checkpoint: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Turn the quantized weights of the source and of those added into floats, if that is asked."""
    sources = [checkpoint, *checkpoint.added]
    if options.dequantize:
        results = [floats.in_floats(each, options.output_dtype, ledger) for each in sources]
        if not any(results):
            ledger.warn(
                f"--dequantize does nothing, since {checkpoint.name} has no quantized weights."
            )
        sources = [result or source for result, source in zip(results, sources, strict=True)]
    for source in sources:  # Bytes that need their type to mean anything would lose it on the way.
        if tensor := next((each for each in source.tensors if each.blocks), None):
            raise UsageError(
                f"{source.name} holds quantized weights, such as {tensor.name!r}. Add --dequantize."
            )
    return replace(sources[0], added=sources[1:])


def drop_leftover_settings(source: Checkpoint, options: Options, ledger: Ledger) -> Checkpoint:
    """Leave out the quantizer's settings of a model that has only floats.

    A model that was loaded in 4 bits, merged and saved in floats keeps them. A loader would then
    demand that quantizer, and take the floats for its codes.
    """
    if not ((options.to_folder or source.target) and recognition.has_only_settings(source)):
        return source
    if not (step := settings.step_at_run_time(source.side_files)):
        return floats.without_settings(source, ledger)
    if source.target and source.target.name != "hf":
        ledger.doubt(
            "quantizer-setting",
            f"{source.name} has {step}, which adds a step to the forward pass. streamvit cannot "
            f"give {source.target.name} that step.",
        )
    return source
